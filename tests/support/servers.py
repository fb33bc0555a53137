"""Servers on loopback: the endpoint's routes without Ray, and any server process."""

import asyncio
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlsplit

import requests

REQUEST_TIMEOUT_SECONDS = 60
FAILING_PLUGIN_SOURCE = """
def encode(texts):
    if "crash" in texts:
        raise KeyError("crash")
    return [[len(text), 1] for text in texts]


class FailingRetriever:
    def fit(self, examples):
        self.vectors = encode([example.input for example in examples])

    def score(self, queries):
        query_vectors = encode([query.input for query in queries])
        return [[-abs(length - query_length) for length, _ in self.vectors] for query_length, _ in query_vectors]
"""


def write_failing_plugin_file(directory):
    """Write a retriever and an encoder that raise on the text "crash" to `directory`, and return the file's path."""
    path = directory / "failing_components.py"
    path.write_text(FAILING_PLUGIN_SOURCE)
    return path


def send_partial_request(url, token=""):
    """Return a connection that has sent `url` the request for the query "apple", without the last 8 bytes."""
    parts = urlsplit(url)
    connection = socket.create_connection((parts.hostname, parts.port), REQUEST_TIMEOUT_SECONDS)
    headers = f"Host: {parts.netloc}\r\nAuthorization: Bearer {token}\r\nContent-Length: 17"
    connection.sendall(f'POST /select HTTP/1.1\r\n{headers}\r\n\r\n{{"query":'.encode())
    return connection


def wait_until(condition, timeout=120, interval=0.02):
    """Poll `condition` every `interval` seconds, ignoring connection errors, and return its first true value."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(requests.ConnectionError, requests.Timeout):
            result = condition()
            if result:
                return result
        time.sleep(interval)
    raise TimeoutError(f"The condition was still false after {timeout} s.")


class LocalRegistryHandle:
    """Calls a `PoolRegistry` in this process, with the interface of a Serve handle."""

    def __init__(self):
        from shotcaller.serve.pool_registry import PoolRegistry

        self.registry = PoolRegistry()

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self.registry, name))


class EndpointClient:
    """Sends requests to `replica`, which listens at `url`."""

    def __init__(self, url, replica):
        self.url = url
        self.replica = replica

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=REQUEST_TIMEOUT_SECONDS, **options)

    def post(self, body, path="/select", **options):
        return requests.post(self.url + path, json=body, timeout=REQUEST_TIMEOUT_SECONDS, **options)


@contextmanager
def start_endpoint(pool, limits=None, token=None, registry=None, settings=None, **keywords):
    """Run one replica behind a gateway, with `settings` or else `keywords`, and yield its `EndpointClient`."""
    import uvicorn
    from starlette.routing import request_response

    from shotcaller.config.files import load_settings
    from shotcaller.serve.gateway import Gateway
    from shotcaller.serve.messages import call_asgi_app
    from shotcaller.serve.options import Limits, hash_token
    from shotcaller.serve.replica import Replica
    from shotcaller.serve.routes import create_http_app

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as server_thread:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        replica = Replica(url, str(pool), settings or load_settings(keywords), registry or LocalRegistryHandle())
        limits = Limits(**(limits or {}))
        token_hash = hash_token(token) if token else None
        gateway = Gateway(partial(call_asgi_app, create_http_app(replica, limits, token_hash)), limits, token_hash)
        app = request_response(gateway.forward_request)
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="critical"))

        async def run_server():
            await replica.start()
            await server.serve([listener])

        future = server_thread.submit(asyncio.run, run_server())
        try:
            wait_until(lambda: server.started or future.done())
            if future.done():
                future.result()  # raises the start-up error
            yield EndpointClient(url, replica)
        finally:
            server.should_exit = True


@contextmanager
def run_server_process(arguments, health_url, **popen_options):
    """Run the command `arguments`, and yield its process once `health_url` responds."""
    with subprocess.Popen([str(argument) for argument in arguments], **popen_options) as process:
        try:
            wait_until(lambda: process.poll() is not None or requests.get(health_url, timeout=5).ok, 240, interval=0.2)
            assert process.poll() is None
            yield process
        finally:
            process.terminate()

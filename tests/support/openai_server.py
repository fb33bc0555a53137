"""Scripted HTTP servers on loopback: a general one, and one that imitates OpenAI's chat endpoint."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

POLL_INTERVAL_SECONDS = 0.01
RESPONSE_DELAY_SECONDS = 0.02  # long enough for concurrent requests to overlap


@contextmanager
def run_scripted_server(handle_request):
    """Serve `handle_request` on a free loopback port, and yield the server's URL.

    `handle_request` receives an object with `method`, `path`, `headers` and `body`. It returns the status code, the
    body (bytes or a JSON value) and, optionally, a dict of headers.
    """

    class RequestHandler(BaseHTTPRequestHandler):
        def send_scripted_response(self):
            request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=request_body)
            status_code, body, *optional_headers = handle_request(request)
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            headers = {"Content-Type": "application/json"} | dict(*optional_headers)
            self.send_response(status_code)
            for name, value in headers.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    for method in ("GET", "HEAD", "POST"):
        setattr(RequestHandler, f"do_{method}", RequestHandler.send_scripted_response)

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[POLL_INTERVAL_SECONDS]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class FakeChatServer:
    """Answers "red" and continues past the stop string, unless `get_error_status` returns a status for the query."""

    def __init__(self):
        self.base_url = None
        self.request_bodies = []
        self.max_concurrent_requests = 0
        self.get_error_status = lambda query: None
        self._active_request_count = 0
        self._lock = threading.Lock()

    @property
    def received_queries(self):
        return [body["messages"][-1]["content"] for body in self.request_bodies]

    def reset(self):
        """Forget the requests so far, and answer every later one."""
        self.request_bodies = []
        self.get_error_status = lambda query: None

    def handle_request(self, request):
        body = json.loads(request.body)
        with self._lock:
            self.request_bodies.append(body)
            self._active_request_count += 1
            self.max_concurrent_requests = max(self.max_concurrent_requests, self._active_request_count)
        time.sleep(RESPONSE_DELAY_SECONDS)
        with self._lock:
            self._active_request_count -= 1
        if status_code := self.get_error_status(body["messages"][-1]["content"]):
            # Some real servers echo the key, or a field that they do not know.
            error = {"message": f"rejected {request.headers['Authorization']} {body.get('gateway', '')}"}
            return status_code, {"error": error}, {"Retry-After-Ms": "1"}
        choice = {"message": {"content": "\nred\nInput: more"}, "finish_reason": "length"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 11, "completion_tokens": 3}}


@contextmanager
def run_chat_server():
    """Yield a running `FakeChatServer`."""
    server = FakeChatServer()
    with run_scripted_server(server.handle_request) as url:
        server.base_url = f"{url}/v1"
        yield server

"""`shotcaller serve`, which runs the endpoint on this machine until it is interrupted."""

import argparse
import logging
import os
import re
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shotcaller.config.fields import pop_options
from shotcaller.config.settings import Settings
from shotcaller.errors import ShotcallerError, summarize_error
from shotcaller.jobs.arguments import (
    JOB_ONLY_SETTINGS,
    add_option_flags,
    add_pool_arguments,
    get_option_values,
    parse_settings,
)
from shotcaller.serve.options import TOKEN_VARIABLE, Limits, ServerOptions, is_loopback, read_token, read_token_hash

if TYPE_CHECKING:
    from shotcaller.resources import WorkerResources

APPLICATION_NAME = "shotcaller"
KEEP_ALIVE_SECONDS = 90
SHUTDOWN_TIMEOUT_SECONDS = 20  # for the requests in progress
# Each variable reduces the latency of every request. The replica never blocks the event loop that Serve then shares.
LOW_LATENCY_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
}

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    add_pool_arguments(parser)
    add_option_flags(parser, ServerOptions)
    add_option_flags(parser, Settings, exclude=JOB_ONLY_SETTINGS)


def run_command(arguments: argparse.Namespace) -> None:
    """Run the endpoint that `arguments` describe."""
    settings = parse_settings(arguments)
    settings.validate_not_bound()
    settings.validate_not_auto()
    run_server(arguments.pool, settings, ServerOptions(**get_option_values(arguments, ServerOptions)))


def run_server(pool_path: str, settings: Settings, options: ServerOptions) -> None:
    """Serve the pool at `pool_path` with `settings` and `options`, until Ctrl-C or SIGTERM."""
    from shotcaller.jobs.ray_executor.session import start_ray_session, uses_cluster

    if uses_cluster():
        raise ShotcallerError("This command runs on one machine: unset RAY_ADDRESS, or use `serve deploy` instead.")
    if not read_token() and not is_loopback(options.host):
        raise ShotcallerError(
            f"The endpoint returns the pool's text, so --host {options.host} needs {TOKEN_VARIABLE} to be set."
        )
    with _open_listener(options.host, options.port) as listener:
        _validate_pool(pool_path, settings)

        logger.warning("Loading the model, and encoding the rows that are not in the index.")
        os.environ.update(LOW_LATENCY_ENVIRONMENT)
        stdout = sys.stdout  # the Ray session redirects it
        uses_object_store = any(path.startswith(("s3:", "gs:")) for path in (pool_path, settings.index or ""))
        with _relay_to_stderr() as log_path, start_ray_session(uses_object_store=uses_object_store):
            endpoint = _deploy_endpoint(pool_path, settings, options, log_path)
            url_host = f"[{options.host}]" if ":" in options.host else options.host
            url = f"http://{url_host}:{listener.getsockname()[1]}"
            with suppress(KeyboardInterrupt):
                print(f"Serving {pool_path} at {url}; Ctrl-C stops it.", file=stdout, flush=True)
                _run_gateway(endpoint, options, listener)


def extract_startup_error(serve_message: str) -> str:
    """Return one sentence from `serve_message`, in which Serve quotes the traceback of a replica's constructor."""
    messages = re.findall(r"^\S*(?:ShotcallerError|ConfigError): (.+)", serve_message, re.MULTILINE)
    if messages:
        return messages[-1]
    last_line = serve_message.strip().splitlines()[-1]
    return f"The replica failed to start: {last_line.rstrip('.')}."


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ShotcallerError(f"Port {port} of {host} cannot be used ({summarize_error(error)}): set --port.") from None


@contextmanager
def _relay_to_stderr() -> Iterator[str]:
    """Yield the path of a named pipe, and copy what any process writes to it to standard error."""

    def copy_lines() -> None:
        with path.open(encoding="utf-8", errors="replace") as pipe:
            sys.stderr.writelines(pipe)

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "replicas.log")
        os.mkfifo(path)
        thread = threading.Thread(target=copy_lines, daemon=True)
        thread.start()
        try:
            with path.open("w"):  # the reader reaches the end only once every writer has closed the pipe
                yield str(path)
        finally:
            thread.join(SHUTDOWN_TIMEOUT_SECONDS)


def _validate_pool(pool_path: str, settings: Settings) -> None:
    """Read the pool, so that its errors and skipped rows are reported before Ray starts."""
    from shotcaller.config.sources import read_pool

    pool = read_pool(pool_path, settings)
    if pool.skipped_count:
        logger.warning(pool.describe_skipped())


def _deploy_endpoint(pool_path: str, settings: Settings, options: ServerOptions, log_path: str) -> Any:
    """Start the replicas, and return the handle of their deployment."""
    import ray.serve

    from shotcaller.serve.app import LOGGING_CONFIG, build_endpoint

    logging.getLogger("ray.serve").disabled = True
    resources = _plan_replicas(ray.cluster_resources(), settings, options.replicas)
    application = build_endpoint(
        pool_path,
        settings,
        pop_options(Limits, options.to_dict()),
        resources.thread_count,
        log_path,
        num_replicas=resources.worker_count,
        ray_actor_options={"num_cpus": resources.cpus, "num_gpus": resources.gpus},
    )
    ray.serve.start(proxy_location="Disabled", logging_config=LOGGING_CONFIG)
    try:
        return ray.serve.run(application, name=APPLICATION_NAME, route_prefix=None)
    except RuntimeError as error:
        # The exception only names the deployment. Its status has the cause.
        deployments = ray.serve.status().applications[APPLICATION_NAME].deployments
        messages = [str(error), *(deployment.message for deployment in deployments.values())]
        raise ShotcallerError(extract_startup_error("\n".join(messages))) from None


def _run_gateway(endpoint: Any, limits: Limits, listener: socket.socket) -> None:
    """Forward the requests on `listener` to the handle `endpoint`, until a signal raises `KeyboardInterrupt`.

    This process replaces Serve's HTTP proxy, which would make three remote calls for each request instead of one.
    """
    import uvicorn
    from starlette.routing import request_response

    from shotcaller.serve.app import send_with_retries
    from shotcaller.serve.gateway import Gateway

    gateway = Gateway(partial(send_with_retries, endpoint), limits, read_token_hash())
    config = uvicorn.Config(
        request_response(gateway.forward_request),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    uvicorn.Server(config).run([listener])


def _plan_replicas(ray_resources: dict[str, float], settings: Settings, replica_count: int) -> WorkerResources:
    """Return the resources of each replica. Replicas may share a core, but not a GPU."""
    import psutil

    from shotcaller.resources import InsufficientResourcesError, Node, WorkerRequirements, plan_resources

    core_count = min(int(ray_resources["CPU"]), psutil.cpu_count(logical=False) or 1)
    node = Node(core_count, int(ray_resources.get("GPU", 0)))
    uses_gpu = settings.device != "cpu" and node.gpus > 0
    gpus_per_replica = settings.gpus_per_worker or int(uses_gpu)
    requirements = WorkerRequirements(gpus_per_replica, worker_count=replica_count)
    try:
        return plan_resources(requirements, [node], shares_cpus=True)
    except InsufficientResourcesError:
        raise ShotcallerError(
            f"--replicas {replica_count} needs {gpus_per_replica * replica_count} GPU(s), and there are {node.gpus}."
        ) from None

"""Connects to the cluster that RAY_ADDRESS names, or starts a private Ray that listens only on loopback."""

import io
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path

import psutil

from shotcaller.actors.home import REAL_HOME_VARIABLE, restore_home

QUIET_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0", "RAY_BACKEND_LOG_LEVEL": "fatal"}
PRIVATE_ENVIRONMENT = {
    # Despite its name this works on Linux too: the node is 127.0.0.1, and no external address is looked up.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # Nothing uses idle workers here, and on a few cores their timers slow the model down.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # The same goes for metrics and task events, which only the dashboard reads.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",  # by default, every other process takes precedence over the model
}
# A private Ray has no nodes to add and forwards no logs, but these processes would keep polling for both.
UNUSED_PROCESS_SCRIPTS = ("autoscaler/_private/monitor.py", "_private/log_monitor.py")


def uses_cluster() -> bool:
    """Return whether RAY_ADDRESS names a cluster."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def is_ray_initialized() -> bool:
    """Return whether this process is connected to Ray, without importing it."""
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized()


@contextmanager
def start_ray_session(*, uses_object_store: bool = False) -> Iterator[None]:
    """Connect to Ray for the duration of the block. An existing connection is used as it is, and stays open.

    Ray reads its environment variables when it is imported, so import it only inside the block. `uses_object_store`
    means that the job uses S3 or GCS, whose clients may need this machine's instance credentials.
    """
    if is_ray_initialized():
        yield
        return
    os.environ.update(QUIET_ENVIRONMENT)
    if not uses_cluster():
        os.environ.update(PRIVATE_ENVIRONMENT)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        if not uses_object_store:
            os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(io.StringIO()))  # Ray prints its retries there, whatever the log level
        with _preserve_sigterm_handler(), _mute_stderr():
            _connect(stack)
        yield


def _connect(stack: ExitStack) -> None:
    """Initialize Ray, and register its shutdown on `stack`."""
    import ray

    previous_children = set(psutil.Process().children())
    if uses_cluster():
        ray.init(log_to_driver=False, logging_level=logging.CRITICAL)
    else:
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = (
            False  # in case the caller imported Ray before its variable was set
        )
        # TMPDIR can be too long for the socket paths that Ray creates in its temporary directory.
        parent_directory = os.environ.get("RAY_TMPDIR", "/tmp")
        directory = stack.enter_context(tempfile.TemporaryDirectory(dir=parent_directory, ignore_cleanup_errors=True))
        with _use_temporary_home(directory):
            ray.init(
                "local",
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                _temp_dir=directory,
            )
    ray_processes = set(psutil.Process().children()) - previous_children
    stack.callback(_shut_down, ray.shutdown, ray_processes)
    for process in ray_processes:
        with suppress(psutil.Error):
            if any(argument.endswith(UNUSED_PROCESS_SCRIPTS) for argument in process.cmdline()):
                process.kill()


def _shut_down(shutdown: Callable[[], None], ray_processes: set[psutil.Process]) -> None:
    """Call `shutdown`, then kill `ray_processes` and their descendants, since a worker can deadlock as it exits.

    Other child processes, such as multiprocessing's resource tracker, keep running.
    """
    processes = ray_processes.copy()
    for process in ray_processes:
        with suppress(psutil.Error):
            processes.update(process.children(recursive=True))
    shutdown()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Remove the handler that Ray installs in the main thread, which prints a native stack trace."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _mute_stderr() -> Iterator[None]:
    """Redirect file descriptor 2, to which Ray's native code writes even that its log level was set."""
    original_descriptor = os.dup(2)
    with Path(os.devnull).open("w") as null_file:
        os.dup2(null_file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original_descriptor, 2)
        os.close(original_descriptor)


@contextmanager
def _use_temporary_home(directory: str) -> Iterator[None]:
    """Set HOME to `directory`, with the file without which Ray queries cloud metadata even with usage stats off."""
    real_home = str(Path.home())
    Path(directory, "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update({"HOME": directory, REAL_HOME_VARIABLE: real_home, "PYTHONUSERBASE": site.getuserbase()})
    try:
        yield
    finally:
        restore_home()

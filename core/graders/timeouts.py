"""Calls a user's scoring function with a timeout, from any thread.

A function in a file or a module runs in a subprocess, which can always be killed. A Python object may share state with
its caller, so it stays in the caller's process and is interrupted by an exception.
"""

import contextvars
import ctypes
import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from numbers import Real
from typing import Any, NamedTuple, Self

from shotcaller.data.example import Example
from shotcaller.errors import (
    ShotcallerError,
    describe_exception,
    format_option,
    is_using_flag_names,
    use_flag_names,
)
from shotcaller.plugins import Plugin

REPEAT_INTERVAL_SECONDS = 0.05  # the function may catch the exception that interrupts it
EXIT_TIMEOUT_SECONDS = 5


class ScoreResult(NamedTuple):
    """The score of one output, or the reason why it has none."""

    score: float = 0.0
    error: str | None = None


class GraderTimeoutError(BaseException):
    """Interrupts a scoring function. It is not an `Exception`, which the function is likely to catch."""


class InProcessScorer:
    """Calls the Python object of `plugin`."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin

    def start(self) -> None:
        """Raise `ShotcallerError` if the object is not callable."""
        _load_function(self._plugin)

    def compute_score(self, reply: str, query: Example, timeout: float) -> ScoreResult:
        """Score `reply` for `query`. Raise `GraderTimeoutError` after `timeout` seconds."""
        call = partial(_call_function, self._plugin.load(), reply, query.record or {})
        # Signals reach only the main thread. Leaving it would break a function that sets signal handlers of its own.
        if threading.current_thread() is threading.main_thread():
            return _call_with_alarm(call, timeout)
        return _call_in_thread(call, timeout)


class SubprocessScorer:
    """Calls the function that `plugin` names in a subprocess, which starts on first use and again after a failure."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin
        self._lock = threading.RLock()
        self._process: _ScoringProcess | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[Plugin]]:
        return type(self), (self._plugin,)

    def start(self) -> None:
        """Load the function, and raise `ShotcallerError` if that fails. Loading has no timeout."""
        with self._lock:
            if self._process:
                return
            self._process = _ScoringProcess()
            try:
                load_error = self._send_request((self._plugin, is_using_flag_names()), timeout=None)
            except ChildProcessError as error:
                load_error = f"{format_option('grader', self._plugin.label)} cannot be loaded ({error})."
            if load_error:
                self._process = None
                raise ShotcallerError(load_error)

    def compute_score(self, reply: str, query: Example, timeout: float) -> ScoreResult:
        """Score `reply` for `query`. Raise `GraderTimeoutError` after `timeout` seconds."""
        with self._lock:
            self.start()
            try:
                return self._send_request((reply, query.record_json or "{}", timeout), timeout)
            except ChildProcessError as error:
                return ScoreResult(error=f"the grader failed ({error})")

    def _send_request(self, request: tuple[Any, ...], timeout: float | None) -> Any:
        process = self._process
        assert process
        try:
            process.connection.send(request)
            if not process.connection.poll(timeout):
                raise GraderTimeoutError
            return process.connection.recv()
        except BaseException as error:
            self._process = None
            exit_code = process.kill()
            if isinstance(error, EOFError | ConnectionError):
                raise ChildProcessError(f"its process ended with exit code {exit_code}") from None
            raise


class _ScoringProcess:
    """A subprocess that runs `serve_requests`. It ends when this object is collected, or when the interpreter exits."""

    def __init__(self) -> None:
        self.connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            search_path = [os.fspath(path) for path in sys.path]
            script = (
                f"import sys; sys.path[:] = {search_path!r}; import {__name__} as m; m.serve_requests({descriptor})"
            )
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", script],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                start_new_session=True,  # so that the programs that the function has started are killed with it
            )
        weakref.finalize(self, _stop_process, self._popen, self.connection)

    def kill(self) -> int:
        """Kill the subprocess and its descendants, and return its exit code."""
        return _kill_process_group(self._popen)


def serve_requests(descriptor: int) -> None:
    """Load the plugin that arrives on the connection `descriptor`, and then score each request until it is closed."""
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        plugin, uses_flag_names = connection.recv()
        try:
            with use_flag_names(uses_flag_names):
                function = _load_function(plugin)
        except ShotcallerError as error:
            connection.send(str(error))
            return
        connection.send(None)
        while True:
            reply, record_json, timeout = connection.recv()
            # If the parent has been killed, nothing else would end a function that never returns.
            faulthandler.dump_traceback_later(timeout + EXIT_TIMEOUT_SECONDS, exit=True)
            result = _call_function(function, reply, json.loads(record_json))
            faulthandler.cancel_dump_traceback_later()
            connection.send(result)


def _load_function(plugin: Plugin) -> Callable[..., Any]:
    function = plugin.load()
    if not callable(function):
        option = format_option(plugin.option_name, plugin.label)
        raise ShotcallerError(f"{option} cannot be loaded (it is {type(function).__name__}, not a function).")
    return function


def _call_function(function: Callable[..., Any], reply: str, record: dict[str, Any]) -> ScoreResult:
    try:
        score = function(reply, record)
        if hasattr(score, "item"):  # a NumPy or PyTorch scalar
            score = score.item()
        if not isinstance(score, Real) or not 0 <= float(score) <= 1:
            raise ValueError(f"it returned {score!r:.40}, not True, False or a number from 0 to 1")
    except (Exception, SystemExit) as error:
        return ScoreResult(error=f"the grader failed ({describe_exception(error)})")
    return ScoreResult(float(score))


def _call_with_alarm(call: Callable[[], ScoreResult], timeout: float) -> ScoreResult:
    """Return the result of `call`. A signal interrupts it, even in a regular expression or a huge power."""
    is_running = True
    has_timed_out = False

    def interrupt_call(*_: object) -> None:
        nonlocal has_timed_out
        if is_running:
            has_timed_out = True
            raise GraderTimeoutError

    previous_handler = signal.signal(signal.SIGALRM, interrupt_call)
    previous_timer = signal.setitimer(signal.ITIMER_REAL, timeout, REPEAT_INTERVAL_SECONDS)
    try:
        result = call()
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGALRM, previous_handler)
    if has_timed_out:  # the function caught the exception, so its result is not a grade
        raise GraderTimeoutError
    return result


def _call_in_thread(call: Callable[[], ScoreResult], timeout: float) -> ScoreResult:
    """Return the result of `call`, from a daemon thread that is abandoned after `timeout` seconds."""
    future: Future[ScoreResult] = Future()

    def run_call() -> None:
        with suppress(GraderTimeoutError):
            future.set_result(call())

    thread = threading.Thread(target=run_call, daemon=True, context=contextvars.copy_context())
    thread.start()
    try:
        return future.result(timeout)
    except TimeoutError:
        # An abandoned loop would compete for the interpreter lock until the process exits.
        assert thread.ident
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(GraderTimeoutError))
        raise GraderTimeoutError from None


def _stop_process(popen: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()
    try:
        popen.wait(EXIT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        _kill_process_group(popen)


def _kill_process_group(popen: subprocess.Popen[bytes]) -> int:
    with suppress(ProcessLookupError):
        os.killpg(popen.pid, signal.SIGKILL)
    return popen.wait()

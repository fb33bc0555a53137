"""The entry point of the `shotcaller` command: argument parsing, logging and exit codes."""

import argparse
import atexit
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NamedTuple, NoReturn

from shotcaller.errors import ShotcallerError, summarize_error, use_flag_names

logger = logging.getLogger(__name__)

EXIT_SUCCESS = 0
EXIT_SYSTEM_ERROR = 1
EXIT_USER_ERROR = 2
EXIT_INTERRUPTED = 128 + signal.SIGINT

ENVIRONMENT_DEFAULTS = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}


class Command(NamedTuple):
    """A command's module, relative to the package `shotcaller`, and its line in the help."""

    module_name: str
    description: str


COMMANDS = {
    "run": Command("jobs.commands.run", "select, order, generate and grade"),
    "select": Command("jobs.commands.select", "select and order only; queries need no answers"),
    "compare": Command("jobs.commands.compare", "run several retrievers and orders on the same queries, and rank them"),
    "grade": Command("jobs.commands.grade", "grade outputs that were generated elsewhere"),
    "index": Command("jobs.commands.index", "encode the pool and store the embeddings"),
    "serve": Command("jobs.commands.serve", "answer POST /select over HTTP, with a page to try it"),
    "reload": Command("jobs.commands.reload", "make a running endpoint read its pool again"),
    "study": Command("studies.command", "reproduce a figure or a table of either paper"),
    "scale": Command(
        "jobs.commands.scale",
        "measure accuracy, throughput, latency and memory as the pool, shots, candidates and workers vary",
    ),
}


class ArgumentParser(argparse.ArgumentParser):
    """A parser that raises `ShotcallerError` for a usage error, instead of exiting."""

    def error(self, message: str) -> NoReturn:
        """Raise `message` as a one-line error."""
        if message.startswith("unrecognized arguments") and ": -" not in message:
            message += "; a glob, or a name with spaces, needs quotes"
        raise ShotcallerError(f"{message} (see `{self.prog} --help`).")


class ProgressAwareHandler(logging.StreamHandler):
    """A handler that keeps its lines apart from a progress bar on the same stream."""

    def emit(self, record: logging.LogRecord) -> None:
        """Write `record` on a line of its own, and redraw any progress bar below it."""
        from shotcaller.execution.progress import ProgressBar  # imports pyarrow

        with ProgressBar.external_write_mode(self.stream):
            super().emit(record)


def build_parser(command_names: Collection[str] | None = None) -> ArgumentParser:
    """Build the parser. Only the commands in `command_names`, by default all, are imported and get their flags."""
    parser = ArgumentParser(prog="shotcaller", description="Picks and orders the few-shot examples for each LLM query.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=command.description, description=command.description, allow_abbrev=False
        )
        if command_names is None or name in command_names:
            module = import_module(f"shotcaller.{command.module_name}")
            module.add_arguments(subparser)
            subparser.add_argument(
                "--verbose", action="store_true", help="log the settings and stages, and show an error's traceback"
            )
            subparser.set_defaults(run_command=module.run_command)
    return parser


def execute_command(argv: Sequence[str]) -> None:
    """Run the command line `argv`, and let its exceptions propagate."""
    arguments = _parse_arguments(argv)
    arguments.run_command(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default that of this process, and return the exit code."""
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A summary may quote text that the terminal's encoding cannot represent.
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None:
        argv = sys.argv[1:]
        atexit.register(_skip_final_garbage_collection)
    with use_flag_names(), _treat_sigterm_as_interrupt():
        return _run_and_report_errors(argv)


def _run_and_report_errors(argv: Sequence[str]) -> int:
    """Run the command line `argv`, print an expected error as one line, and return the exit code."""
    try:
        arguments = _parse_arguments(argv)
        with _log_to_stderr(is_verbose=arguments.verbose):
            arguments.run_command(arguments)
    except ShotcallerError as error:
        _print_error(str(error))
        return EXIT_USER_ERROR
    except OSError as error:
        _print_error(f"{summarize_error(error)}; once that is fixed, the same command resumes the job.")
        return EXIT_SYSTEM_ERROR
    except KeyboardInterrupt:
        _print_error("Interrupted; the same command resumes the job.")
        return EXIT_INTERRUPTED
    return EXIT_SUCCESS


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    first_positional = [word for word in argv if not word.startswith("-")][:1]
    return build_parser(first_positional).parse_args(argv)


def _print_error(message: str) -> None:
    print(f"shotcaller: {message}", file=sys.stderr)


@contextmanager
def _treat_sigterm_as_interrupt() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM, so that the job releases its lease at once.

    `ray job stop` and the preemption notice of a spot instance send that signal.
    """
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def _log_to_stderr(*, is_verbose: bool) -> Iterator[None]:
    """Show the package's warnings as plain lines. If `is_verbose`, add INFO records, times and tracebacks."""
    handler = ProgressAwareHandler(sys.stderr)
    if is_verbose:
        handler.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d %(message)s", "%H:%M:%S"))
    package_logger = logging.getLogger("shotcaller")
    previous_level = package_logger.level
    previous_propagate = package_logger.propagate
    package_logger.addHandler(handler)
    package_logger.setLevel(logging.INFO if is_verbose else logging.WARNING)
    package_logger.propagate = False  # a library's root handler would repeat every record
    try:
        yield
    except ShotcallerError, OSError, KeyboardInterrupt:
        logger.info("The command failed.", exc_info=True)
        raise
    finally:
        package_logger.removeHandler(handler)
        package_logger.setLevel(previous_level)
        package_logger.propagate = previous_propagate


def _skip_final_garbage_collection() -> None:
    """Save the second or more that the interpreter's last garbage collection takes.

    Triton's bindings would then report the uncollected objects as leaks, so standard error is discarded.
    """
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

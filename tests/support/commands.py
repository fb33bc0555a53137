"""Runs the command line in this process, and reads what it stored."""

import json
import sys
from pathlib import Path

import pyarrow.parquet as pq

SHOTCALLER = str(Path(sys.executable).with_name("shotcaller"))


def build_arguments(command, **flags):
    arguments = [command]
    for name, value in flags.items():
        arguments.append(f"--{name.replace('_', '-')}")
        if value is not True:
            arguments.append(str(value))
    return arguments


def run_command(command, **flags):
    """Run `shotcaller command` and return its exit code."""
    from shotcaller.jobs.cli import main

    return main(build_arguments(command, **flags))


def run_job(command, **flags):
    """Run a command that must succeed, and return its result rows and summary if `flags` has `out`."""
    assert run_command(command, **flags) == 0
    return read_outputs(flags["out"]) if "out" in flags else None


def read_outputs(output_directory):
    """Return the result rows, read as one Parquet directory as a user would, and the summary."""
    from shotcaller.storage import Location

    directory = Location.parse(output_directory)
    results = pq.read_table((directory / "results").path, filesystem=directory.filesystem)
    return results.to_pylist(), json.loads((directory / "summary.json").read_bytes())

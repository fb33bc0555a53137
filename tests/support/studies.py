"""Runs `shotcaller study` in this process, and reads what it stored."""

import csv
import json

from support.commands import build_arguments


def run_study_command(name, **flags):
    """Run `shotcaller study name` and return its exit code."""
    from shotcaller.jobs.cli import main

    return main(["study", *build_arguments(name, **flags)])


def run_study(name, **flags):
    """Run a study of one experiment that must succeed, and return its table's rows and its records."""
    assert run_study_command(name, **flags) == 0
    output_directory = flags["out"]
    figures = list(output_directory.glob("*.png"))
    assert figures
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in figures)
    (records,) = json.loads((output_directory / "data.json").read_text())["cells"].values()
    rows = list(csv.DictReader((output_directory / "table.csv").read_text().splitlines()))
    return rows, records

"""`shotcaller grade`: grade outputs that were generated elsewhere."""

import argparse

from shotcaller.config.settings import Settings
from shotcaller.jobs.arguments import add_option_flags, add_output_argument, parse_settings

GRADING_SETTINGS = ("task", "grader", "grader_timeout", "id", "encoding", "stop", "limit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    parser.add_argument("file", help="outputs and their gold answers, in any format that a pool may have")
    parser.add_argument("--prediction", required=True, help="column of the outputs")
    parser.add_argument("--gold", help="column of the gold answers (default: the task's)")
    add_output_argument(parser)
    add_option_flags(parser, Settings, include=GRADING_SETTINGS)


def run_command(arguments: argparse.Namespace) -> None:
    """Grade the file that `arguments` name, and print the summary."""
    from shotcaller.jobs.grade import grade_file
    from shotcaller.jobs.locations import resolve_locations
    from shotcaller.jobs.reports.summary import validate_any_succeeded
    from shotcaller.jobs.reports.terminal import format_grades

    settings, output_directory = resolve_locations(parse_settings(arguments), arguments.out)
    assert output_directory
    summary = grade_file(arguments.file, arguments.prediction, arguments.gold, settings, output_directory)
    print(format_grades(summary, output_directory))
    validate_any_succeeded(summary)

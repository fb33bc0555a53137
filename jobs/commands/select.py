"""`shotcaller select`: select and order, without generating."""

import argparse
from typing import Any

from shotcaller.config.settings import Settings
from shotcaller.errors import ShotcallerError
from shotcaller.jobs.arguments import add_job_arguments, add_option_flags, create_settings, read_settings_keywords
from shotcaller.jobs.commands.common import create_job, run_and_print


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    add_job_arguments(parser)
    parser.add_argument("--openai-batch", action="store_true", help="also write the prompts as a batch file")
    add_option_flags(parser, Settings)


def run_command(arguments: argparse.Namespace) -> None:
    """Build the prompts that `arguments` describe, and print their summary."""
    keywords = read_settings_keywords(arguments)
    if arguments.openai_batch:
        keywords.setdefault("engine", "openai")
        _validate_batch_keywords(keywords)
    settings = create_settings(keywords)
    settings.validate_not_bound()
    job = create_job(arguments, settings, is_graded=False)
    if not arguments.openai_batch:
        run_and_print(job, is_graded=False)
        return
    from shotcaller.jobs.openai_batch import FILE_NAME_PATTERN, write_batch_files
    from shotcaller.jobs.output_files import validate_output_files
    from shotcaller.jobs.reports.terminal import format_batch_files

    assert job.output_directory
    validate_output_files(job.output_directory, [FILE_NAME_PATTERN])
    run_and_print(job, is_graded=False)
    print(format_batch_files(write_batch_files(job.config, job.runtime, job.output_directory)))


def _validate_batch_keywords(keywords: dict[str, Any]) -> None:
    if keywords["engine"] != "openai" or keywords.get("labels"):
        raise ShotcallerError("--openai-batch cannot go with --labels, or with another --engine.")
    if "generator" not in keywords:
        raise ShotcallerError("--openai-batch needs the name of the model that is to answer: set --generator.")

"""`shotcaller run`: select, order, generate and grade."""

import argparse

from shotcaller.config.settings import Settings
from shotcaller.jobs.arguments import add_job_arguments, add_option_flags, parse_settings
from shotcaller.jobs.commands.common import add_dry_run_argument, create_job, run_and_print


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    add_job_arguments(parser)
    add_dry_run_argument(parser)
    add_option_flags(parser, Settings)


def run_command(arguments: argparse.Namespace) -> None:
    """Run the job that `arguments` describe, and print its summary."""
    job = create_job(arguments, parse_settings(arguments), is_graded=True)
    run_and_print(job, is_dry_run=arguments.dry_run)

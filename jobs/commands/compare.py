"""`shotcaller compare`: run several methods on the same queries, and rank them."""

import argparse

from shotcaller.config.settings import COMPARED_SETTINGS, Settings
from shotcaller.config.variants import DEFAULT_COMPARED_RETRIEVERS, build_comparison
from shotcaller.jobs.arguments import (
    add_job_arguments,
    add_option_flags,
    parse_integer_list,
    parse_name_list,
    read_settings_keywords,
)
from shotcaller.jobs.commands.common import add_dry_run_argument, create_job, run_and_print


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    add_job_arguments(parser)
    parser.add_argument("--seeds", type=int, default=1, help="runs of each method that depends on the seed")
    add_dry_run_argument(parser)
    add_option_flags(
        parser,
        Settings,
        list_options={
            **dict.fromkeys(COMPARED_SETTINGS, (parse_name_list, "several, with commas")),
            "shots": (parse_integer_list, "several, with commas"),
        },
        default_texts={"select": ",".join(DEFAULT_COMPARED_RETRIEVERS)},
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Run the comparison that `arguments` describe, and print its table."""
    settings, variants = build_comparison(read_settings_keywords(arguments), arguments.seeds)
    job = create_job(arguments, settings, is_graded=True, variants=variants, seed_count=arguments.seeds)
    run_and_print(job, is_dry_run=arguments.dry_run)

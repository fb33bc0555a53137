"""The steps that the commands with a pool and an output directory share."""

import argparse
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shotcaller.config.settings import Settings
from shotcaller.config.variants import MethodVariant
from shotcaller.imports import pause_garbage_collection

if TYPE_CHECKING:
    from shotcaller.jobs.job import Job
    from shotcaller.jobs.reports.summary import Summary
    from shotcaller.storage import Location


def add_dry_run_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--dry-run` to `parser`."""
    parser.add_argument("--dry-run", action="store_true", help="select, and count what generation would cost")


def create_job(
    arguments: argparse.Namespace,
    settings: Settings,
    *,
    is_graded: bool,
    variants: Sequence[MethodVariant] = (),
    seed_count: int | None = None,
) -> Job:
    """Read the pool and the queries that `arguments` name, and return the job that writes to `--out`."""
    from shotcaller.config.sources import read_job_pool, read_queries
    from shotcaller.jobs.locations import resolve_locations

    settings, output_directory = resolve_locations(settings, arguments.out)
    pool = read_job_pool(arguments.pool, settings, arguments.queries)
    queries = read_queries(arguments.queries, settings, is_graded=is_graded)
    # This imports PyTorch, so it waits until the files have been validated.
    with pause_garbage_collection():
        from shotcaller.jobs.job import Job
    return Job(settings, pool, queries, output_directory, variants=variants, seed_count=seed_count)


def run_and_print(job: Job, *, is_graded: bool = True, is_dry_run: bool = False) -> None:
    """Run `job` and print its summary, or if `is_dry_run` print what its generation would cost."""
    from shotcaller.jobs.job import require_engine_module
    from shotcaller.jobs.reports import terminal

    # A missing package is reported before the job waits for a cluster's nodes.
    require_engine_module(job.settings, is_generating=is_graded and not is_dry_run)
    stdout = sys.stdout  # while Ray runs, sys.stdout is redirected to hide its messages

    def print_summary(summary: Summary, results_directory: Location) -> None:
        if job.config.seed_count:
            print(terminal.format_comparison(summary, results_directory.parent), file=stdout)
        else:
            print(terminal.format_run(summary, results_directory), file=stdout)

    with job:
        if is_dry_run:
            print(terminal.format_dry_run(job.run_dry(), job.settings.model), file=stdout)
        else:
            job.run(is_graded=is_graded, on_summary=print_summary)

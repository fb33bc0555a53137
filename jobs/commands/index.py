"""`shotcaller index`: encode the pool and store the embeddings."""

import argparse

from shotcaller.config.settings import Settings
from shotcaller.errors import ShotcallerError
from shotcaller.imports import pause_garbage_collection
from shotcaller.jobs.arguments import add_option_flags, add_pool_arguments, parse_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    add_pool_arguments(parser)
    add_option_flags(parser, Settings)


def run_command(arguments: argparse.Namespace) -> None:
    """Encode the rows of the pool that the index lacks, and print their count."""
    settings = parse_settings(arguments)
    if not settings.needs_index:
        raise ShotcallerError(f"--select {settings.select} with {settings.shots} shots keeps no index.")
    from shotcaller.config.sources import read_pool
    from shotcaller.jobs.locations import resolve_locations
    from shotcaller.jobs.reports.terminal import format_index

    settings, _ = resolve_locations(settings, None)
    pool = read_pool(arguments.pool, settings)
    # This imports PyTorch, so it waits until the pool has been validated.
    with pause_garbage_collection():
        from shotcaller.jobs.job import Job
    with Job(settings, pool, None, None) as job:
        index_summary = job.build_index()
    print(format_index(index_summary))

"""`shotcaller scale`: measure a job while its pool size, shots, candidates and workers vary."""

import argparse

from shotcaller.config.files import merge_config_file
from shotcaller.config.settings import SWEPT_SETTINGS, Settings
from shotcaller.imports import pause_garbage_collection
from shotcaller.jobs.arguments import (
    add_job_arguments,
    add_option_flags,
    create_settings,
    get_settings_keywords,
    parse_integer_list,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    add_job_arguments(parser)
    parser.add_argument("--pool-sizes", type=parse_integer_list, help="such as 100,1000 (default: each power of ten)")
    list_option = (parse_integer_list, "a list such as 2,1,4 is swept, and its first value is used elsewhere")
    add_option_flags(parser, Settings, list_options=dict.fromkeys(SWEPT_SETTINGS, list_option))


def run_command(arguments: argparse.Namespace) -> None:
    """Run the sweep that `arguments` describe, and print its table."""
    keywords = get_settings_keywords(arguments)
    keywords |= {name: keywords[name][0] for name in SWEPT_SETTINGS if name in keywords}
    settings = create_settings(merge_config_file(keywords, arguments.config))
    settings.validate_not_auto()
    with pause_garbage_collection():
        from shotcaller.config.sources import read_job_pool, read_queries
        from shotcaller.jobs.job import require_engine_module
        from shotcaller.jobs.locations import resolve_locations
        from shotcaller.jobs.scale import build_sweep_points, run_sweep

    require_engine_module(settings, is_generating=True)
    settings, output_directory = resolve_locations(settings, arguments.out)
    assert output_directory
    pool = read_job_pool(arguments.pool, settings, arguments.queries)
    queries = read_queries(arguments.queries, settings, is_graded=True)
    sweeps = {name: getattr(arguments, name) or [] for name in ("pool_sizes", *SWEPT_SETTINGS)}
    print(run_sweep(build_sweep_points(settings, pool, sweeps), pool, queries, output_directory))

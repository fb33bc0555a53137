"""`shotcaller.evaluate` and `shotcaller.compare`: the jobs of the `run` and `compare` commands, from Python."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from shotcaller.config.fields import get_option_specs
from shotcaller.config.files import load_settings, merge_config_file
from shotcaller.config.settings import Settings
from shotcaller.config.variants import MethodVariant, build_comparison
from shotcaller.errors import validate_names
from shotcaller.imports import pause_garbage_collection

if TYPE_CHECKING:
    import pyarrow as pa

    from shotcaller.storage import Location

type PathLike = str | os.PathLike[str]


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """The outcome of `evaluate` or `compare`. It displays as a table in a terminal and in a notebook."""

    results: pa.Table  # with the columns of the `results` directory of a run
    summary: dict[str, Any]  # as in summary.json

    def __repr__(self) -> str:
        from shotcaller.jobs.reports.tables import render_summary_text

        return render_summary_text(self.summary)

    def _repr_html_(self) -> str:
        from shotcaller.jobs.reports.tables import render_summary_html

        return render_summary_html(self.summary)


def evaluate(
    pool: Any,
    queries: Any,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """Select demonstrations from `pool` for each of `queries`, generate the answers, and grade them.

    `pool` and `queries` are paths, lists of dicts or tables. `settings` are the command line's flags with underscores,
    and `config` is the path of a file of them. `select`, `encoder`, `generator` and `grader` also take your own
    objects, and `task` takes a dict. With `out`, the run is stored in that directory and the same call resumes it;
    without `out` and `index`, nothing is written. `progress` shows progress bars on standard error.
    """
    return _run_job(load_settings(settings, config), pool, queries, out, shows_progress=progress)


def compare(
    pool: Any,
    queries: Any,
    *,
    seeds: int = 1,
    out: PathLike | None = None,
    config: PathLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """Evaluate several methods on the same `queries`, and test their differences.

    The settings `select`, `order`, `criterion` and `shots` each take a list, and every combination is a method. One
    that depends on the seed runs `seeds` times. The other parameters are those of `evaluate`.
    """
    validate_names(settings, get_option_specs(Settings), "There is no setting")
    shared_settings, variants = build_comparison(merge_config_file(settings, config), seeds)
    return _run_job(shared_settings, pool, queries, out, variants=variants, seed_count=seeds, shows_progress=progress)


def _run_job(
    settings: Settings,
    pool_source: Any,
    query_source: Any,
    out: PathLike | None,
    *,
    variants: Sequence[MethodVariant] = (),
    seed_count: int | None = None,
    shows_progress: bool,
) -> Evaluation:
    from shotcaller.config.sources import read_job_pool, read_queries
    from shotcaller.jobs.executors import LOCAL, get_required_executor
    from shotcaller.jobs.locations import resolve_locations

    pool = read_job_pool(pool_source, settings, query_source)
    queries = read_queries(query_source, settings, is_graded=True)
    with pause_garbage_collection():
        import pyarrow as pa

        from shotcaller.execution.store import StageStore
        from shotcaller.jobs.job import Job

    with ExitStack() as stack:
        for plugin in settings.plugins.values():
            if out is not None or plugin.option_name == "encoder":  # no other fingerprint outlives the call
                stack.callback(plugin.record_use)
        settings, output_directory = resolve_locations(settings, out, defaults_to_memory=True)
        assert output_directory
        if output_directory.is_in_memory:
            stack.callback(output_directory.remove)
            executor_choice = get_required_executor(settings, is_in_memory=True)
            if not settings.index and executor_choice and executor_choice.name == LOCAL:
                settings = settings.replace(index=str(_get_memory_index_root()))
        job = Job(
            settings,
            pool,
            queries,
            output_directory,
            variants=variants,
            seed_count=seed_count,
            shows_progress=shows_progress,
        )
        summary, results_directory = stack.enter_context(job).run()
        results = pa.concat_tables(StageStore(results_directory).read_tables())
    return Evaluation(results, json.loads(json.dumps(summary)))


@cache
def _get_memory_index_root() -> Location:
    """Return the index of the calls that write no files. They share it, so a process encodes each row once."""
    from shotcaller.storage import Location

    return Location.create_in_memory()

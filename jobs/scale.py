"""Measures a job while its pool size, shots, candidates and workers vary, one at a time."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shotcaller.config.settings import SWEPT_SETTINGS, Settings
from shotcaller.data.pool import Pool
from shotcaller.data.store import ExampleStore
from shotcaller.errors import ConfigError, DamagedFileError, ShotcallerError, format_option
from shotcaller.execution.lease import DirectoryLease, acquire_lease
from shotcaller.execution.manifest import RUN_FORMAT, validate_same_inputs
from shotcaller.execution.stage import StageStats
from shotcaller.execution.store import RunStore
from shotcaller.jobs.executors import RAY, ExecutorChoice, get_required_executor, open_executor
from shotcaller.jobs.inputs import Inputs, build_run_inputs
from shotcaller.jobs.job import Job
from shotcaller.jobs.output_files import (
    LATENCY_FILE_NAME,
    SUMMARY_FILE_NAME,
    reserve_output_files,
    validate_output_files,
    write_output_file,
)
from shotcaller.jobs.reports.summary import Summary
from shotcaller.jobs.resume import SWEEP_MANIFEST_NAME, read_sweep_manifest
from shotcaller.resources import WorkerRequirements
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

logger = logging.getLogger(__name__)

UNMEASURED_STAGES = ("encode", "learn", "grade")
DEFAULT_EXECUTOR = ExecutorChoice(RAY, "each point needs a new worker process to measure its peak memory")


@dataclass(frozen=True)
class SweepPoint:
    """One run of a sweep, on the curve of the quantity `swept_name`."""

    swept_name: str
    pool_size: int
    settings: Settings

    @property
    def name(self) -> str:
        """The name of the run's directory. Points on different curves may share it."""
        settings = self.settings
        workers = settings.workers or "all"
        return f"pool-{self.pool_size}-shots-{settings.shots}-of-{settings.candidate_count}-workers-{workers}"


def build_sweep_points(settings: Settings, pool: Pool, sweeps: Mapping[str, Sequence[int]]) -> list[SweepPoint]:
    """Return the points for `sweeps`, which maps `pool_sizes` and the names in `SWEPT_SETTINGS` to their values.

    While one quantity varies, the other settings have their values in `settings`, and the pool has its largest size.
    """
    pool_sizes = sorted(sweeps.get("pool_sizes") or _get_default_pool_sizes(len(pool)))
    if pool_sizes[0] < 1 or pool_sizes[-1] > len(pool):
        raise ConfigError(
            "pool_sizes", f"must lie between 1 and the {len(pool):,} usable rows of {pool.name}, got {pool_sizes}"
        )
    if len(sweeps.get("candidates", ())) > 1 and not settings.searches_orders:
        raise ShotcallerError(
            f"Only a search uses {format_option('candidates')}: "
            f"set {format_option('order')} to first, first-last or exhaustive."
        )
    points = []
    for name in SWEPT_SETTINGS:
        values = sorted(sweeps.get(name, ()))
        if len(values) > 1:
            points += [SweepPoint(name, pool_sizes[-1], _vary_setting(settings, name, value)) for value in values]
    if len(pool_sizes) > 1 or not points:
        points = [SweepPoint("pool_size", pool_size, settings) for pool_size in pool_sizes] + points
    for point in points:
        if point.pool_size < point.settings.shots:
            raise ShotcallerError(f"A pool size of {point.pool_size} is too small for {point.settings.shots} shots.")
        point.settings.validate_search_size(min(point.pool_size, pool.max_group_size))
    return points


def run_sweep(points: Sequence[SweepPoint], pool: Pool, queries: ExampleStore, output_directory: Location) -> str:
    """Run `points`, write the report to `output_directory`, and return its table.

    Each point is an ordinary run under `output_directory/runs`, so an interrupted sweep resumes.
    """
    from shotcaller.jobs.reports.scale import CSV_FILE_NAME, PNG_FILE_NAME, write_scale_report  # imports matplotlib

    settings = max(points, key=lambda point: point.settings.workers or 0).settings
    choice = get_required_executor(settings) or DEFAULT_EXECUTOR
    runtime = ModelRuntime()
    with (
        open_executor(settings, runtime, output_directory, choice=choice) as executor,
        Job(settings, pool, queries, output_directory, executor=executor, runtime=runtime) as base_job,
    ):
        # Reject too many workers now, not after hours of other points.
        executor.plan_workers(WorkerRequirements.from_config(base_job.config))
        with acquire_lease(output_directory) as lease:
            has_written = (output_directory / SWEEP_MANIFEST_NAME).exists()
            reserve_output_files(lease, [CSV_FILE_NAME, PNG_FILE_NAME], has_written=has_written)
            for point in points:
                validate_output_files(output_directory / "runs" / point.name, [SUMMARY_FILE_NAME, LATENCY_FILE_NAME])
            measurements = _measure_points(points, pool, queries, base_job, lease)
            rows = [
                {"varies": point.swept_name, "pool_size": point.pool_size, **measurements[point.name]}
                for point in points
            ]
            return write_scale_report(rows, lease)


def _get_default_pool_sizes(row_count: int) -> set[int]:
    """Return `row_count`, and each power of ten from 100 up to it."""
    digit_count = len(str(row_count))
    return {row_count, *(10**exponent for exponent in range(2, digit_count))}


def _vary_setting(settings: Settings, name: str, value: int) -> Settings:
    changes = {name: value}
    if name == "shots":
        changes["candidates"] = max(settings.candidate_count, value)
    return settings.replace(**changes)


def _measure_points(
    points: Sequence[SweepPoint], pool: Pool, queries: ExampleStore, base_job: Job, lease: DirectoryLease
) -> dict[str, dict[str, Any]]:
    """Return the measurements of `points` by name. `base_job` has the whole pool, and is not run."""
    config = base_job.config
    run_inputs = build_run_inputs(config, base_job.pool, queries)
    inputs = {name: value for name, value in run_inputs.items() if name not in SWEPT_SETTINGS}
    _validate_same_sweep(lease.target, inputs)
    manifest = {"format": RUN_FORMAT, "inputs": inputs, "derived_settings": config.derived_settings}
    measurements: dict[str, dict[str, Any]] = {}
    # The run with the largest pool encodes the rows of all the others.
    for point in sorted(points, key=lambda point: -point.pool_size):
        if point.name in measurements:
            continue
        logger.warning(point.name)
        # The defaults of these settings come from the pool's answers, and must not vary with its size.
        settings = point.settings.replace(max_new_tokens=config.max_new_tokens, stop=config.settings.stop)
        subset = pool.sample_subset(point.pool_size, abs(settings.seed))
        run_directory = lease.target / "runs" / point.name
        with Job(settings, subset, queries, run_directory, executor=base_job.executor, runtime=base_job.runtime) as job:
            summary, _ = job.run()
            lease.confirm()
            (lease.target / SWEEP_MANIFEST_NAME).write_bytes(json.dumps(manifest, indent=2).encode())
            latency_seconds = _load_or_measure_latency(job, run_directory)
        measurements[point.name] = {
            **_extract_measurements(summary),
            "select_latency_ms": 1000 * latency_seconds,
            "run": point.name,
        }
    return measurements


def _validate_same_sweep(output_directory: Location, inputs: Inputs) -> None:
    try:
        validate_same_inputs(output_directory, read_sweep_manifest(output_directory).inputs, inputs)
    except DamagedFileError as error:
        logger.warning("%s Writing it again; each run still validates its own inputs.", error)


def _load_or_measure_latency(job: Job, run_directory: Location) -> float:
    """Return the median seconds that `job` takes to select for a single query."""
    latency_path = run_directory / LATENCY_FILE_NAME
    if not latency_path.exists():
        with acquire_lease(run_directory) as lease:
            seconds = job.create_stages(RunStore(run_directory, lease)).measure_latency()
            content = json.dumps({"format": RUN_FORMAT, "median_seconds": seconds}).encode()
            write_output_file(lease, LATENCY_FILE_NAME, content)
    return json.loads(latency_path.read_bytes())["median_seconds"]


def _extract_measurements(summary: Summary) -> dict[str, Any]:
    """Return the columns of scale.csv that come from a run's `summary`."""
    stages = {
        name: stats for name, stats in summary["stages"].items() if name not in UNMEASURED_STAGES and stats.get("rows")
    }
    selection_stats = [stats for name, stats in stages.items() if name != "generate"]
    generation_stats = [stats for name, stats in stages.items() if name == "generate"]
    low, high = summary["exact_match_interval"]
    return {
        "shots": summary["settings"]["shots"],
        "candidates": summary["settings"]["candidates"],
        "workers": max((stats["workers"] for stats in stages.values()), default=None),
        "exact_match": summary["exact_match"],
        "exact_match_low": low,
        "exact_match_high": high,
        "failed": summary["failed"],
        "select_per_second": _compute_throughput(selection_stats),
        "generate_per_second": _compute_throughput(generation_stats),
        "worker_gib": _compute_peak_gib([stats["memory"] for stats in selection_stats]),
        "gpu_gib": _compute_peak_gib([stats["gpu_memory"] for stats in selection_stats]),
    }


def _compute_throughput(stage_stats: Sequence[StageStats]) -> float | None:
    """Return the queries that pass through all the stages of `stage_stats` in a second, or None if there are none."""
    # A sharded search has one row for each query and shard.
    seconds_per_query = sum(stats["working_seconds"] * stats.get("shards", 1) / stats["rows"] for stats in stage_stats)
    return 1 / seconds_per_query if seconds_per_query else None


def _compute_peak_gib(byte_counts: Sequence[int]) -> float | None:
    return max(byte_counts, default=0) / 2**30 or None

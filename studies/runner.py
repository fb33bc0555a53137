"""Runs a study's measurements, as ordinary jobs or as stages of the study's own functions. Both are resumable."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from shotcaller.config.resolved import ResolvedConfig
from shotcaller.config.settings import Settings
from shotcaller.config.sources import load_pool, read_pool, read_queries
from shotcaller.config.variants import MethodVariant
from shotcaller.data.pool import Pool
from shotcaller.data.store import ExampleStore
from shotcaller.errors import ShotcallerError
from shotcaller.execution.lease import acquire_lease
from shotcaller.execution.repair import remove_damaged_files, repair_manifest
from shotcaller.execution.stage import Executor, Record, Stage, Worker
from shotcaller.execution.store import RunStore, StageStore
from shotcaller.hashing import derive_seed, hash_values
from shotcaller.jobs.copy_version import validate_copy_version
from shotcaller.jobs.executors import get_hardware
from shotcaller.jobs.inputs import build_selection_inputs
from shotcaller.jobs.job import Job
from shotcaller.resources import WorkerRequirements, WorkEstimate
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location
from shotcaller.studies.recipe_loader import ExperimentConfig
from shotcaller.studies.workers import Analysis, AnalysisWorker, Trial, TrialWorker

RECORDS_STAGE = "records"

logger = logging.getLogger(__name__)


class StudyRunner:
    """Runs the jobs and stages of one `experiment` on `executor`, each in a subdirectory of `output_directory`.

    The methods take the subdirectory's `name`, and `changes` to `settings` that apply to that call only.
    """

    pool: Pool  # set by `load_data`
    queries: ExampleStore

    def __init__(
        self,
        experiment: ExperimentConfig,
        settings: Settings,
        output_directory: Location,
        executor: Executor,
        runtime: ModelRuntime,
    ) -> None:
        self.experiment = experiment
        self.options = experiment.options
        self.settings = settings
        self.runtime = runtime
        self._output_directory = output_directory
        self._executor = executor

    def load_data(self) -> None:
        """Read the experiment's pool, reduced to `pool_size` rows, and its queries."""
        pool = load_pool(self.experiment.pool_path, self.settings, query_source=self.experiment.queries_path)
        self.pool = pool.sample_subset(self.options.pool_size or len(pool), derive_seed(self.settings.seed))
        self.queries = read_queries(str(self.experiment.queries_path), self.settings, is_graded=True)

    def resolve_config(self, **changes: Any) -> ResolvedConfig:
        """Return the configuration with `changes`, or raise if the model or the pool does not allow them."""
        with self._create_job(self._output_directory, changes) as job:
            return job.config

    def run_job(self, name: str, variants: Sequence[MethodVariant] = (), **changes: Any) -> dict[str, Any]:
        """Return the summary of a run, or of a comparison if there are `variants`."""
        self._log_start(name)
        with self._create_job(self._output_directory / name, changes, variants) as job:
            summary, _ = job.run(is_graded=True)
        return summary

    def measure_correctness(self, name: str, **changes: Any) -> np.ndarray:
        """Run a job, and return whether the answer to each query is correct."""
        self.run_job(name, **changes)
        tables = StageStore(self._output_directory / name / "results").read_tables(["correct"])
        return np.concatenate([table["correct"].to_numpy() for table in tables])

    def analyze_prompts(
        self, name: str, analyze: Analysis, query_indices: Sequence[int] | None = None, **changes: Any
    ) -> list[Record]:
        """Return what `analyze` gives for each query at `query_indices`, by default all, with its index as `row`.

        A query that has no prompt, or fewer shots than requested, is skipped.
        """
        indices = list(range(len(self.queries)) if query_indices is None else query_indices)
        if not indices:
            return []
        with self._create_job(self._output_directory / name, changes) as job:
            inputs = build_selection_inputs(job.config, job.pool, self.queries)
            inputs |= {"probes": self.options.probes, "queries probed": hash_values(indices)}
            with self._open_store(name, inputs) as (run_store, store):
                if not store.is_finished:
                    validate_copy_version(store, job.pool, self.queries)
                    store.update_manifest(inputs=inputs, derived_settings=job.config.derived_settings)
                    stages = job.create_stages(run_store)
                    stages.encode_pool()
                    create_worker = partial(
                        AnalysisWorker, stages.config, stages.pool_index, stages.queries, indices, analyze
                    )
                    self._run_stage(store, create_worker, len(indices), stages.requirements)
                records = _read_records(store)
            if not records:
                shots = job.config.settings.shots
                raise ShotcallerError(f"No query of {self.experiment.title} has a prompt with {shots} shots.")
        return records

    def run_trials(self, name: str, run_trial: Trial, trial_count: int, data_hash: str) -> list[Record]:
        """Return the results of `trial_count` calls of `run_trial`.

        `data_hash` identifies everything that the results depend on apart from the options and the seed.
        """
        inputs = {"the study's options": hash_values(self.options.to_dict(), self.settings.seed), "its data": data_hash}
        with self._open_store(name, inputs) as (_, store):
            if not store.is_finished:
                store.update_manifest(inputs=inputs)
                device = get_hardware(self._executor, self.settings).device
                requirements = WorkerRequirements(gpus=1, worker_count=self.settings.workers)
                self._run_stage(store, partial(TrialWorker, run_trial, device), trial_count, requirements)
            return _read_records(store)

    def _create_job(self, directory: Location, changes: dict[str, Any], variants: Sequence[MethodVariant] = ()) -> Job:
        settings = self.settings.replace(**changes)
        return Job(
            settings,
            read_pool(self.pool, settings),
            self.queries,
            directory,
            variants=variants,
            seed_count=self.options.seeds if variants else None,
            executor=self._executor,
            runtime=self.runtime,
        )

    @contextmanager
    def _open_store(self, name: str, inputs: dict[str, Any]) -> Iterator[tuple[RunStore, StageStore]]:
        """Lease the directory `name`, and yield its store and its records stage, whose inputs must equal `inputs`."""
        self._log_start(name)
        directory = self._output_directory / name
        self._executor.validate_shared_directory(directory, "out")
        with acquire_lease(directory) as lease:
            run_store = RunStore(directory, lease)
            store = run_store.get_stage(RECORDS_STAGE)
            repair_manifest(store)
            store.validate_inputs(inputs)
            remove_damaged_files(store)
            yield run_store, store

    def _run_stage(
        self,
        store: StageStore,
        create_worker: Callable[[ModelRuntime], Worker],
        row_count: int,
        requirements: WorkerRequirements,
    ) -> None:
        estimate = WorkEstimate(row_count, seconds_per_row=1, max_batch_size=1)
        stage = Stage(
            name="study", store=store, create_worker=create_worker, estimate=estimate, requirements=requirements
        )
        self._executor.run_stages([stage])
        store.finish()

    def _log_start(self, name: str) -> None:
        logger.warning("%s: %s", self.experiment.title, name)


def _read_records(store: StageStore) -> list[Record]:
    rows = [row for table in store.read_tables() for row in table.to_pylist()]
    errors = [row["error"] for row in rows if row["error"]]
    if errors:
        logger.warning("Left out %d of %d (first: %s).", len(errors), len(rows), errors[0])
    return [json.loads(row["record"]) for row in rows if not row["error"]]

"""Defines the stages that process a job's queries. The stages that process its pool are in `shotcaller.prepare`."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shotcaller.actors.generate import GenerateWorker, get_driver_partition_size, regrade_results
from shotcaller.actors.schemas import build_result_schema
from shotcaller.actors.select import SelectWorker
from shotcaller.actors.shard_search import MergedShardRetriever, QueryEncodeWorker, ShardSearchWorker
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.pool import Pool
from shotcaller.data.store import ExampleStore
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.errors import ShotcallerError
from shotcaller.execution.stage import Executor, Record, Stage, StageStats, Worker
from shotcaller.execution.store import RunStore, StageStore
from shotcaller.prepare import PoolPreparer
from shotcaller.resources import CostModel, WorkerRequirements, WorkEstimate
from shotcaller.retrievers.grads import count_grads_shards
from shotcaller.runtime import ModelRuntime

logger = logging.getLogger(__name__)

LATENCY_QUERY_COUNT = 15


class JobStages:
    """Builds the stages of one job, runs those that others depend on, and collects their statistics.

    Unless `executor` is local, `pool` and `queries` are copied to files under the lease of `store`, where every worker
    can read them.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        runtime: ModelRuntime,
        pool: Pool,
        queries: ExampleStore | None,
        executor: Executor,
        store: RunStore,
    ) -> None:
        self.runtime = runtime
        self.executor = executor
        self.store = store
        self.requirements = WorkerRequirements.from_config(config)
        self._driver_pool = pool  # only this one has the user's original rows
        self._query_stats: dict[str, StageStats] = {}
        self._auto_evidence: Mapping[str, Any] | None = None
        if not executor.is_local:
            config = _divide_cpu_memory(config, executor.plan_workers(self.requirements).workers_per_node)
            pool = pool.make_portable(store.lease.directory / "pool.rows")
            queries = queries and queries.make_portable(store.lease.directory / "queries.rows")
        self._queries = queries
        self.preparer = PoolPreparer(config, runtime, pool, executor, store, queries)

    @property
    def config(self) -> ResolvedConfig:
        """The configuration, with the results of the pool's stages so far."""
        config = self.preparer.config
        return config.apply_auto_choice(self._auto_evidence) if self._auto_evidence else config

    @property
    def pool_index(self) -> PoolIndex:
        """The pool, and its embeddings once `encode_pool` has run."""
        return self.preparer.pool_index

    @property
    def queries(self) -> ExampleStore:
        """The queries, in a form that the workers can read."""
        assert self._queries is not None
        return self._queries

    @property
    def stats(self) -> dict[str, StageStats]:
        """The statistics of the stages that have finished, by name."""
        return self.preparer.stats | self._query_stats

    def encode_pool(self, known_errors: Mapping[int, str] = {}) -> dict[int, str]:
        """Encode the rows that the index lacks, and return the errors by pool index.

        The rows in `known_errors` are not tried again.
        """
        if not self.config.embedding_types:
            return {}
        errors = self.preparer.encode_pool(known_errors)
        if errors:
            logger.warning(self.pool_index.pool.describe_skipped())
        return errors

    def restore_auto_choice(self, evidence: Mapping[str, Any]) -> None:
        """Use the method that an earlier attempt's `evidence` names, in place of auto."""
        self._auto_evidence = evidence

    def build_selection_stage(self, on_finished: Callable[[], None]) -> Stage:
        """Return the stage that writes the selections, after searching the shards of a pool that needs them."""
        retriever = self._search_shards()

        def record_stats(stats: StageStats) -> None:
            self._query_stats["select"] = stats
            on_finished()

        stage = self._build_stage(
            "select",
            self.store.selections,
            partial(SelectWorker, self.config, self.pool_index, self.queries, retriever=retriever),
            self._cost_model.estimate_selection(self.config, has_candidates=retriever is not None),
        )
        return replace(stage, on_finished=record_stats)

    def build_generation_stage(self) -> Stage:
        """Return the stage that answers and grades the selections."""
        config = self.config
        selections = self.store.selections
        if config.settings.labels or config.settings.generates_on_driver:
            return self._build_driver_generation_stage()
        create_worker = partial(
            GenerateWorker,
            config,
            self.pool_index.pool,
            self.queries,
            selections.read_rows,
            max_prompt_tokens=self._get_max_prompt_tokens(),
        )
        stage = self._build_stage(
            "generate", self.store.results, create_worker, self._cost_model.estimate_generation(config)
        )
        requirements = WorkerRequirements.from_config(config, config.generator_checkpoint.gpu_count)
        can_reuse_engine = config.settings.engine == "transformers" and config.shares_engine
        return replace(stage, requirements=requirements, releases_models=not can_reuse_engine)

    def measure_latency(self) -> float:
        """Return the median seconds that a worker takes to select for a batch of one query."""
        self.encode_pool()
        stage = Stage(
            name="latency",
            store=self.store.get_scratch_stage("latency"),
            create_worker=partial(SelectWorker, self.config, self.pool_index, self.queries),
            estimate=WorkEstimate(min(len(self.queries), LATENCY_QUERY_COUNT), seconds_per_row=0, max_batch_size=1),
            requirements=replace(self.requirements, worker_count=1),
            batch_size=1,
        )
        (stats,) = self.executor.run_stages([stage])
        return stats["median_step_seconds"]

    @cached_property
    def _cost_model(self) -> CostModel:
        # The pool from before encoding, so that batch sizes do not depend on which rows failed.
        return CostModel(self.config, self.runtime, self._driver_pool, self.queries)

    def _build_stage(
        self, name: str, store: StageStore, create_worker: Callable[[ModelRuntime], Worker], estimate: WorkEstimate
    ) -> Stage:
        return Stage(
            name=name,
            store=store,
            create_worker=create_worker,
            estimate=estimate,
            requirements=self.requirements,
            batch_size=self.config.settings.batch_size,
            on_finished=partial(self._query_stats.__setitem__, name),
        )

    def _build_driver_generation_stage(self) -> Stage:
        """Return the generation stage of a job whose answers need no device.

        One process makes all the requests, so `concurrency` limits the whole job, and an API key stays on the driver.
        """
        config = self.config
        selections = self.store.selections
        pool = self._driver_pool
        partition_size = get_driver_partition_size(config, pool, selections.manifest.partition_size)
        stage = self._build_stage(
            "grade" if config.settings.labels else "generate",
            self.store.results,
            partial(GenerateWorker, config, pool, self.queries, selections.read_rows),
            WorkEstimate(len(self.queries), seconds_per_row=0, max_batch_size=partition_size),
        )
        return replace(
            stage,
            requirements=None,
            batch_size=None,
            partition_size=partition_size,
            retries_rows=config.settings.generates_on_driver,
        )

    def _get_max_prompt_tokens(self) -> int:
        """Return an upper bound on the length of the generator's prompts, by which vLLM sizes its context."""
        selections = self.store.selections
        if self.config.generator_spec or not selections.is_finished:
            return self.config.context - self.config.max_new_tokens
        tables = selections.read_tables(["prompt_tokens"])
        return max(pc.max(table["prompt_tokens"]).as_py() for table in tables)

    def _search_shards(self) -> MergedShardRetriever | None:
        """Search a pool whose embeddings exceed a worker's memory, and return a retriever of the merged candidates.

        Each shard is loaded once, by one worker, and searched for all the queries. Return None if the pool has one
        shard, or if the job's methods require each selection worker to read the shards itself.
        """
        variants = self.config.seeded_variants
        if len(variants) > 1 or not self.config.embedding_types or self.config.settings.distinct:
            return None
        config = self.config.apply_variant(variants[0])
        if not config.settings.retriever_spec.supports_sharding:
            return None
        min_shard_count = count_grads_shards(config, self.pool_index.pool)
        if min_shard_count <= 1:
            return None
        query_count = len(self.queries)
        query_embeddings = StageStore(self.store.selections.directory / "_targets", self.store.lease)
        matrices_path = query_embeddings.directory / "_matrices.safetensors"
        if not query_embeddings.has_work:
            query_embeddings.update_manifest()
            matrices_path.remove()  # a stage without work does not fix the model, so these may be another model's
        create_encoder = partial(QueryEncodeWorker, config, self.pool_index, self.queries, matrices_path)
        estimate = self._cost_model.estimate_query_encoding()
        self.executor.run_stages([self._build_stage("aim", query_embeddings, create_encoder, estimate)])

        shard_results = StageStore(self.store.selections.directory / "_found", self.store.lease)
        requirements = WorkerRequirements.from_config(config, gpus=1)
        shard_count = self._choose_shard_count(shard_results, min_shard_count, requirements)
        create_searcher = partial(
            ShardSearchWorker,
            config,
            self.pool_index,
            query_embeddings.read_rows,
            query_count,
            shard_count,
            matrices_path,
        )
        stage = self._build_stage(
            "search", shard_results, create_searcher, self._cost_model.estimate_search(shard_count)
        )
        self.executor.run_stages([replace(stage, requirements=requirements, partition_size=query_count)])
        self._query_stats["search"]["shards"] = shard_count
        return MergedShardRetriever(shard_results.read_rows, query_count, shard_count)

    def _choose_shard_count(self, store: StageStore, min_shard_count: int, requirements: WorkerRequirements) -> int:
        """Return the shard count of the work in `store`, or if that is too low, clear `store` and record a new one."""
        if store.has_work and store.manifest.shard_count >= min_shard_count:
            return store.manifest.shard_count
        seconds = self._cost_model.estimate_search(1).seconds
        worker_count = self.executor.plan_workers(requirements).count_workers(seconds)
        shards_per_worker = math.ceil(min_shard_count / worker_count)
        shard_count = min(shards_per_worker * worker_count, len(self.pool_index.pool))
        store.clear()
        store.update_manifest(shard_count=shard_count)
        return shard_count


class RegradeWorker(Worker):
    """Grades the outputs in the finished stage `results` with the grader of `config`."""

    def __init__(
        self, config: ResolvedConfig, pool: Pool, queries: ExampleStore, results: StageStore, runtime: ModelRuntime
    ) -> None:
        self.config = config
        self.queries = queries
        self.results = results
        self.runtime = runtime
        self.schema = build_result_schema(config, pool, queries)

    def prepare_retry(self, finished: pa.Table) -> list[int]:
        """Return the index of every query in `finished`."""
        return finished["row"].unique().to_pylist()

    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yield the regraded results of the queries at `indices`."""
        stored = self.results.read_rows(indices)
        yield regrade_results(self.config, self.runtime, self.queries, stored, self.schema).to_pylist()

    def build_error_records(self, indices: Sequence[int], message: str) -> list[Record]:
        """Raise, since an error record would replace a stored output."""
        raise ShotcallerError(f"The stored output of row {indices[0]} cannot be graded: {message}.")

    def is_final(self, records: list[Record]) -> bool:
        """Return False, since the next attempt may have yet another grader and must not find these in the journal."""
        return False


def build_regrading_stage(config: ResolvedConfig, pool: Pool, queries: ExampleStore, results: StageStore) -> Stage:
    """Return the stage that replaces the grades in `results` with those of the grader of `config`."""
    partition_size = results.manifest.partition_size
    return Stage(
        name="regrade",
        store=results,
        create_worker=partial(RegradeWorker, config, pool, queries, results),
        estimate=WorkEstimate(len(queries), seconds_per_row=0, max_batch_size=partition_size),
        requirements=None,
        partition_size=partition_size,
        retries_rows=True,
    )


def _divide_cpu_memory(config: ResolvedConfig, workers_per_node: int) -> ResolvedConfig:
    """Return `config` with one worker's share of a node's memory, if the workers run on CPUs."""
    hardware = config.hardware
    if hardware.device != "cpu":
        return config
    return replace(config, hardware=replace(hardware, memory_bytes=hardware.memory_bytes // workers_per_node))

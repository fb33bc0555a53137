"""Defines the preparation stages and runs them on an executor. `Selector`, jobs and the endpoint share this code."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from shotcaller.candidates import CandidateMask
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.example import Example
from shotcaller.data.pool import Pool
from shotcaller.embeddings.encoders import EncoderSet
from shotcaller.embeddings.index import MISSING, StoredEmbeddings
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.embeddings.versions import resolve_encoder_version
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.execution.lease import acquire_lease, remove_abandoned_copies
from shotcaller.execution.local import LocalExecutor
from shotcaller.execution.stage import Executor, Stage, StageStats
from shotcaller.execution.store import RunStore, StageStore
from shotcaller.prepare.workers import AutoWorker, EncodeWorker, TrainWorker
from shotcaller.resources import CostModel, WorkerRequirements, WorkEstimate
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

INDEX_SCRATCH_NAME = "_jobs"  # under the index root, for the scratch files of `shotcaller index`
CONTROL_ROW_COUNT = 16  # rows that are already encoded, with which a worker that crashed can be tested


@dataclass(frozen=True)
class PreparedPool:
    """What a retriever is created from, and the evidence for the method if `auto` chose it."""

    config: ResolvedConfig
    pool_index: PoolIndex
    auto_evidence: dict[str, Any] | None


def prepare_pool(config: ResolvedConfig, runtime: ModelRuntime, pool: Pool) -> PreparedPool:
    """Run the stages that `config` needs for `pool` in this process. Only the index is written to storage."""
    directory = Location.create_in_memory()
    try:
        with acquire_lease(directory) as lease:
            store = RunStore(directory, lease)
            preparer = PoolPreparer(config, runtime, pool, LocalExecutor(runtime, shows_progress=False), store)
            preparer.encode_pool()
            preparer.train_retrievers()
            evidence = preparer.choose_method(store.race) if config.auto_variant else None
    finally:
        directory.remove()
    return PreparedPool(preparer.config, preparer.pool_index, evidence)


class PoolPreparer:
    """Prepares `pool` on `executor`. Each step updates `config`, `pool_index` and `stats`.

    No retriever is trained on a copy of one of `queries`.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        runtime: ModelRuntime,
        pool: Pool,
        executor: Executor,
        store: RunStore,
        queries: Iterable[Example] | None = None,
    ) -> None:
        self.config = config
        self.pool_index = PoolIndex(pool)
        self.stats: dict[str, StageStats] = {}
        self._runtime = runtime
        self._executor = executor
        self._store = store
        self._queries = queries or ()

    def encode_pool(self, known_errors: Mapping[int, str] | None = None) -> dict[int, str]:
        """Encode the rows that the index lacks, and return the error of each row that cannot be, by pool index.

        The rows in `known_errors` are not tried again. `pool_index` then excludes all rows with an error.
        """
        errors = dict(known_errors or {})
        if not self.config.embedding_types:
            return errors
        start_time = time.perf_counter()
        remove_abandoned_copies(self.config.index_root / INDEX_SCRATCH_NAME, self._store.lease)
        pool = self.pool_index.pool
        with self._runtime.model_lock:
            self.config = resolve_encoder_version(self.config, self._runtime, pool)
        encoder_set = EncoderSet(self.config, self._runtime)
        encoders = {name: encoder_set.get_encoder(name) for name in self.config.embedding_types}
        hashes = {name: encoder.hash_examples(pool) for name, encoder in encoders.items()}
        embeddings = {
            name: encoder.index.find_embeddings(hashes[name], verifies_vectors=True)
            for name, encoder in encoders.items()
        }
        missing = {name: _find_missing(stored, errors) for name, stored in embeddings.items()}

        stages = {}
        for name, pool_indices in missing.items():
            if len(pool_indices):
                encoders[name].index.create_directory()
                stages[name] = self._build_encode_stage(name, pool_indices, embeddings[name])
        stats = StageStats(tokens=0, index=", ".join(str(encoder.index.directory) for encoder in encoders.values()))
        for stage_stats in self._executor.run_stages(list(stages.values())) if stages else ():
            stats.update(stage_stats)

        for name, stage in stages.items():
            token_count, stage_errors = _read_encode_results(stage.store, missing[name])
            stats["tokens"] += token_count
            errors |= stage_errors
            embeddings[name] = encoders[name].index.find_embeddings(hashes[name])
            if len(_find_missing(embeddings[name], errors)):
                raise ShotcallerError(
                    f"What the workers wrote to {encoders[name].index.directory} is not there: "
                    f"{format_option('index')} must be a shared mount or s3://."
                )
        self.pool_index = PoolIndex.from_embeddings(pool, embeddings, errors)
        stats["rows"] = len(np.setdiff1d(np.concatenate(list(missing.values())), list(errors)))
        stats["seconds"] = time.perf_counter() - start_time
        self.stats["encode"] = stats
        return errors

    def train_retrievers(self) -> None:
        """Train each retriever whose state is not stored yet, on one worker each."""
        if not self.config.trained_variants:
            return
        from shotcaller.retrievers.training.checkpoints import get_state_path, read_state

        is_copy = CandidateMask(self.pool_index.pool).mark_copies(self._queries)
        self.pool_index = replace(self.pool_index, withheld_indices=tuple(np.flatnonzero(is_copy).tolist()))
        variants_by_path = {
            get_state_path(self.config.apply_variant(variant), self.pool_index): variant
            for variant in self.config.trained_variants
        }
        variants = [variant for path, variant in variants_by_path.items() if read_state(path) is None]
        if not variants:
            return
        stage = Stage(
            name="learn",
            store=self._store.get_scratch_stage("learn"),
            create_worker=partial(TrainWorker, self.config, self.pool_index, variants),
            estimate=WorkEstimate(len(variants), seconds_per_row=0, max_batch_size=1),
            requirements=WorkerRequirements.from_config(self.config),
        )
        (self.stats["learn"],) = self._executor.run_stages([stage])
        for record in stage.store.read_rows(range(len(variants))).to_pylist():
            if record["error"]:
                option = format_option("select", variants[record["row"]].select)
                raise ShotcallerError(f"{option} cannot be trained: {record['error']}.")

    def choose_method(self, store: StageStore) -> dict[str, Any]:
        """Replace `auto` with the best method on held-out pool rows, and return the evidence, which `store` keeps."""
        config = self.config
        gpu_count = max(config.checkpoint.gpu_count, config.generator_checkpoint.gpu_count)
        stage = Stage(
            name="race",
            title=f"race, in one step of up to {config.settings.budget:,} prompts",
            store=store,
            create_worker=partial(AutoWorker, config, self.pool_index),
            estimate=WorkEstimate(1, seconds_per_row=0, max_batch_size=1),
            requirements=replace(WorkerRequirements.from_config(config, gpu_count), worker_count=1),
        )
        (self.stats["race"],) = self._executor.run_stages([stage])
        store.finish()
        evidence = json.loads(store.read_rows([0])["evidence"][0].as_py())
        self.config = config.apply_auto_choice(evidence)
        return evidence

    def _build_encode_stage(self, embedding_type: str, pool_indices: np.ndarray, stored: StoredEmbeddings) -> Stage:
        pool = self.pool_index.pool
        control_indices = np.flatnonzero(stored.slots != MISSING)[:CONTROL_ROW_COUNT]
        worker_indices = np.concatenate([pool_indices, control_indices])
        cost_model = CostModel(self.config, self._runtime, pool)
        return Stage(
            name="encode",
            title=f"encode {embedding_type}",
            store=self._store.get_scratch_stage(embedding_type),
            create_worker=partial(EncodeWorker, self.config, pool, embedding_type, worker_indices),
            estimate=cost_model.estimate_encoding(embedding_type, len(pool_indices), len(control_indices)),
            requirements=WorkerRequirements.from_config(self.config),
            batch_size=self.config.settings.batch_size,
        )


def _find_missing(embeddings: StoredEmbeddings, errors: Mapping[int, str]) -> np.ndarray:
    return np.setdiff1d(embeddings.missing_indices, list(errors), assume_unique=True)


def _read_encode_results(store: StageStore, pool_indices: np.ndarray) -> tuple[int, dict[int, str]]:
    """Return the tokens that the stage in `store` computed, and its errors by pool index."""
    token_count = 0
    errors = {}
    for table in store.read_tables(["row", "tokens", "error"]):
        token_count += sum(table["tokens"].drop_null().to_pylist())
        for record in table.filter(table["error"].is_valid()).to_pylist():
            errors[int(pool_indices[record["row"]])] = record["error"]
    return token_count, errors

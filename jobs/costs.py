"""Estimates what a job has left to spend: a worker's time, and a generator's requests and tokens."""

from collections import Counter

from shotcaller.actors.generate import RetryPlan, count_requests, get_driver_partition_size, get_output_token_limit
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.pool import Pool
from shotcaller.data.store import ExampleStore
from shotcaller.embeddings.encoders import EncoderSet
from shotcaller.execution.partition import find_missing_rows
from shotcaller.execution.stage import Record
from shotcaller.execution.store import RunStore
from shotcaller.jobs.executors import MAX_LOCAL_SECONDS
from shotcaller.jobs.resume import ResumePlan
from shotcaller.resources import CostModel
from shotcaller.runtime import ModelRuntime

# Estimates assume this method until auto has chosen one.
ASSUMED_AUTO_CHOICE = {"select": "grads", "order": "ranked", "criterion": "entropy"}


def estimate_encoding_seconds(config: ResolvedConfig, runtime: ModelRuntime, pool: Pool) -> float:
    """Return an upper estimate of the seconds that one worker needs to complete the index of `pool`."""
    cost_model = CostModel(config, runtime, pool)
    seconds = 0.0
    for embedding_type in config.embedding_types:
        estimate = cost_model.estimate_encoding(embedding_type, len(pool), 0)
        # Looking the rows up takes a pass over the pool, which is worth it only if the result can change the executor.
        if estimate.seconds > MAX_LOCAL_SECONDS / 2:
            missing_count = _count_unencoded_rows(config, runtime, pool, embedding_type)
            estimate = cost_model.estimate_encoding(embedding_type, missing_count, 0)
        seconds += estimate.seconds
    return seconds


def estimate_run_seconds(
    config: ResolvedConfig, runtime: ModelRuntime, pool: Pool, queries: ExampleStore, plan: ResumePlan
) -> float:
    """Return the seconds that one worker needs for the steps of `plan`, ignoring the rows that are already stored."""
    settings = config.settings
    chosen_config = config.apply_auto_choice(ASSUMED_AUTO_CHOICE)
    cost_model = CostModel(chosen_config, runtime, pool, queries)
    generation = cost_model.estimate_generation(chosen_config)
    seconds = 0.0
    if plan.needs_selection:
        seconds += estimate_encoding_seconds(config, runtime, pool)
        seconds += cost_model.estimate_selection(chosen_config, has_candidates=False).seconds
        prompt_count = settings.train_budget * len(config.trained_variants)
        if config.auto_variant:
            prompt_count += settings.budget
        seconds += prompt_count * generation.seconds_per_row / len(chosen_config.seeded_variants)
    if plan.needs_generation and not (settings.labels or settings.generates_on_driver):
        seconds += generation.seconds
    return seconds


def count_remaining_requests(
    config: ResolvedConfig, runtime: ModelRuntime, pool: Pool, store: RunStore
) -> dict[str, int]:
    """Return the `calls`, `prompt_tokens` and maximum `output_tokens` that the selections in `store` still need."""
    totals = Counter(calls=0, prompt_tokens=0)
    if store.results.has_answers:
        for partition in store.results.partitions:
            totals.update(count_requests(config, runtime, _read_unanswered_selections(store, partition)))
    else:
        # Equal prompts share a request within a partition, so use the partitions that generation would.
        manifest = store.selections.manifest
        partition_size = get_driver_partition_size(config, pool, manifest.partition_size)
        for start in range(0, manifest.row_count, partition_size):
            partition = range(start, min(start + partition_size, manifest.row_count))
            totals.update(count_requests(config, runtime, store.selections.read_rows(partition).to_pylist()))
    return {**totals, "output_tokens": totals["calls"] * get_output_token_limit(config)}


def _read_unanswered_selections(store: RunStore, partition: range) -> list[Record]:
    """Return the selections of `partition` whose results are missing or were unavailable."""
    results = store.results
    retry_plan = None
    if results.get_partition_path(partition).exists():
        retry_plan = RetryPlan.from_results(results.read_rows(partition))
    indices = find_missing_rows(results.read_journal(partition), retry_plan.row_indices if retry_plan else partition)
    if not indices:
        return []
    records = store.selections.read_rows(indices).to_pylist()
    return retry_plan.filter_selections(records) if retry_plan else records


def _count_unencoded_rows(config: ResolvedConfig, runtime: ModelRuntime, pool: Pool, embedding_type: str) -> int:
    if config.encoder_spec and config.encoder_spec.plugin:
        return len(pool)  # the index of a user's encoder is not known until the encoder has run
    encoder = EncoderSet(config, runtime).get_encoder(embedding_type)
    return len(encoder.index.find_embeddings(encoder.hash_examples(pool)).missing_indices)

"""Estimates the time that each stage takes per row, by counting floating-point operations."""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from shotcaller.engine.limits import MAX_CACHED_TOKENS
from shotcaller.orders.criteria import BOUNDS
from shotcaller.resources.estimates import WorkEstimate

if TYPE_CHECKING:
    from shotcaller.config.resolved import ResolvedConfig
    from shotcaller.data.example import Example
    from shotcaller.data.pool import Pool
    from shotcaller.data.store import ExampleStore
    from shotcaller.runtime import ModelRuntime

# These describe two CPU cores and a mid-range GPU, so most machines take less time than estimated.
FLOPS = {"cpu": 1.4e11, "cuda": 2e14}
FLOAT32_SLOWDOWN = {"cpu": 1, "cuda": 8}
SENTENCE_ENCODER_FLOP = 1e9  # a small encoder on a few sentences
SENTENCE_EMBEDDING_TYPES = ("sentences", "answers")
MAX_BATCH_ROWS = 4096
MAX_BATCH_QUERIES = 1024
MAX_BATCH_PROMPTS = {"cpu": 2048, "cuda": 32_768}
GENERATION_BATCH_PROMPTS = {"cpu": 256, "cuda": 4096}  # each is committed when it ends, so a batch may take long
LABEL_TOKEN_COUNT = 64  # computed in addition to the prompt when choosing a label
MIN_WORK_TO_OVERHEAD_RATIO = 8
SAMPLE_SIZE = 64


class CostModel:
    """Estimates the stages that run the model of `config` on `pool` and `queries`."""

    def __init__(
        self, config: ResolvedConfig, runtime: ModelRuntime, pool: Pool, queries: ExampleStore | None = None
    ) -> None:
        self._config = config
        self._runtime = runtime
        self._pool = pool
        self._queries = queries
        self._query_count = len(queries) if queries else 0
        self._device = config.checkpoint.device
        self._float32_flops = FLOPS[self._device] / FLOAT32_SLOWDOWN[self._device]

    def estimate_encoding(self, embedding_type: str, row_count: int, control_row_count: int) -> WorkEstimate:
        """Estimate computing `embedding_type` for `row_count` pool rows, followed by `control_row_count` valid ones."""
        if embedding_type in SENTENCE_EMBEDDING_TYPES:
            seconds_per_row = SENTENCE_ENCODER_FLOP / self._float32_flops
        else:
            seconds_per_row = self._demonstration_seconds
        return WorkEstimate(
            row_count,
            seconds_per_row,
            MAX_BATCH_ROWS,
            control_row_count=control_row_count,
            total_row_count=len(self._pool),
        )

    def estimate_query_encoding(self) -> WorkEstimate:
        """Estimate encoding the queries for a sharded search."""
        hidden_size = self._config.checkpoint.hidden_size
        return WorkEstimate(self._query_count, self._query_seconds, MAX_BATCH_QUERIES, tokens_per_row=hidden_size)

    def estimate_search(self, shard_count: int) -> WorkEstimate:
        """Estimate searching `shard_count` shards. Each pair of a shard and a query is one row."""
        return WorkEstimate(self._query_count * shard_count, self._scan_seconds / shard_count, MAX_BATCH_QUERIES)

    def estimate_selection(self, config: ResolvedConfig, has_candidates: bool) -> WorkEstimate:
        """Estimate selecting with every variant of `config`. With `has_candidates`, the search is already done."""
        estimates = [
            self._estimate_variant_selection(config.apply_variant(variant), has_candidates)
            for variant in config.seeded_variants
        ]
        return WorkEstimate(
            row_count=self._query_count,
            seconds_per_row=sum(estimate.seconds_per_row for estimate in estimates),
            max_batch_size=min(estimate.max_batch_size for estimate in estimates) // len(estimates),
            min_batch_size=max(estimate.min_batch_size for estimate in estimates),
            tokens_per_row=sum(estimate.tokens_per_row for estimate in estimates),
        )

    def estimate_generation(self, config: ResolvedConfig) -> WorkEstimate:
        """Estimate generating for every variant of `config`."""
        variants = config.seeded_variants
        prompt_count = sum(self._count_output_prompts(config.apply_variant(variant)) for variant in variants)
        batch_size = GENERATION_BATCH_PROMPTS[self._device] // prompt_count
        token_count = self._prompt_seconds / self._token_seconds + config.max_new_tokens
        return WorkEstimate(
            row_count=self._query_count,
            seconds_per_row=prompt_count * token_count * self._token_seconds,
            max_batch_size=batch_size,
            min_batch_size=batch_size,
            tokens_per_row=token_count * len(variants),
        )

    def _estimate_variant_selection(self, config: ResolvedConfig, has_candidates: bool) -> WorkEstimate:
        settings = config.settings
        permutation_count = config.count_permutations(self._pool)
        prompt_count = self._count_output_prompts(config)
        query_seconds = self._estimate_retrieval_seconds(config, has_candidates)
        shared_seconds = 0.0  # for the prefixes that all queries have in common
        if settings.likelihood:
            query_seconds += prompt_count * (self._prompt_seconds + self._demonstration_seconds)
        if settings.scores_orders:
            # Permutations that vary more than their first position share all but their last demonstrations.
            unshared_count = settings.shots if settings.order == "first" else 2
            demonstration_seconds = permutation_count * self._demonstration_seconds * unshared_count
            if len(self._pool) <= settings.candidate_count:  # every query has the same candidates
                query_seconds += permutation_count * self._query_seconds
                shared_seconds = self._instruction_seconds + demonstration_seconds
            else:
                query_seconds += permutation_count * self._query_seconds + demonstration_seconds
                shared_seconds = self._instruction_seconds
        if settings.labels and self._config.labels:
            query_seconds += self._estimate_label_seconds(prompt_count)
            shared_seconds = shared_seconds or self._instruction_seconds
        return WorkEstimate(
            row_count=self._query_count,
            seconds_per_row=query_seconds,
            max_batch_size=min(MAX_BATCH_ROWS, MAX_BATCH_PROMPTS[self._device] // permutation_count),
            min_batch_size=self._estimate_min_batch_size(query_seconds, shared_seconds),
            tokens_per_row=prompt_count * self._prompt_seconds / self._token_seconds,
        )

    def _estimate_retrieval_seconds(self, config: ResolvedConfig, has_candidates: bool) -> float:
        spec = config.settings.retriever_spec
        if config.settings.needs_index and not has_candidates:
            search_seconds = self._query_seconds + self._scan_seconds
        else:
            search_seconds = spec.seconds_per_pool_row * len(self._pool)
        return search_seconds + spec.scored_candidate_count * (self._demonstration_seconds + self._query_seconds)

    def _estimate_label_seconds(self, prompt_count: int) -> float:
        if self._config.checkpoint.supports_tree_attention:
            label_seconds = LABEL_TOKEN_COUNT * self._token_seconds
            return prompt_count * (self._prompt_seconds - self._instruction_seconds + label_seconds)
        # Without tree attention, each label takes a padded row that repeats the prompt.
        assert self._config.labels
        label_count = max(map(len, self._config.labels.labels_by_group.values()))
        return prompt_count * self._prompt_seconds * label_count

    def _estimate_min_batch_size(self, query_seconds: float, shared_seconds: float) -> int:
        """Return the batch size that amortizes the shared prefixes, whose uncached part is recomputed per batch."""
        if not query_seconds:
            return 1
        cached_token_count = MAX_CACHED_TOKENS[self._device] if self._config.checkpoint.supports_prefix_cache else 0
        uncached_seconds = shared_seconds - cached_token_count * self._token_seconds
        return round(MIN_WORK_TO_OVERHEAD_RATIO * uncached_seconds / query_seconds)

    def _count_output_prompts(self, config: ResolvedConfig) -> int:
        """Return the number of prompts that one query passes on to generation."""
        return config.count_permutations(self._pool) if config.settings.criterion in BOUNDS else 1

    @cached_property
    def _token_seconds(self) -> float:
        checkpoint = self._config.checkpoint
        flops = self._float32_flops if checkpoint.dtype == "float32" else FLOPS[self._device]
        return 2 * checkpoint.parameter_count / flops

    @cached_property
    def _demonstration_seconds(self) -> float:
        task = self._config.task
        examples = _sample_examples(self._pool)
        return self._estimate_mean_seconds([task.format_demonstration(*example.demonstration) for example in examples])

    @cached_property
    def _instruction_seconds(self) -> float:
        empty_prompt = self._runtime.get_prompt_builder(self._config).build_text([], "")
        return self._estimate_mean_seconds([empty_prompt])

    @cached_property
    def _query_seconds(self) -> float:
        if not self._queries:
            return 0
        task = self._config.task
        return self._estimate_mean_seconds(
            [task.format_query(query.input) for query in _sample_examples(self._queries)]
        )

    @property
    def _prompt_seconds(self) -> float:
        shots = self._config.settings.shots
        return self._instruction_seconds + shots * self._demonstration_seconds + self._query_seconds

    @property
    def _scan_seconds(self) -> float:
        """The time to multiply one query's embedding with those of the largest group."""
        return 4 * self._config.checkpoint.hidden_size * self._pool.max_group_size / self._float32_flops

    def _estimate_mean_seconds(self, texts: list[str]) -> float:
        sequences = self._runtime.get_tokenizer(self._config.checkpoint).encode_texts(texts)
        # Tokens beyond the context length never reach the model.
        return self._token_seconds * fmean(min(len(token_ids), self._config.context) for token_ids in sequences)


def _sample_examples(examples: Pool | ExampleStore) -> Sequence[Example]:
    """Return up to `SAMPLE_SIZE` evenly spaced `examples`."""
    indices = np.unique(np.linspace(0, len(examples) - 1, SAMPLE_SIZE).astype(int))
    return examples.fetch_examples(indices)

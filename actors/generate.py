"""The worker of the generate stage, and the operations on its stored results: retrying, counting and regrading."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from shotcaller.actors.schemas import build_result_schema
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.pool import Pool
from shotcaller.data.store import ExampleStore
from shotcaller.evaluation.evaluator import SelectionEvaluator
from shotcaller.execution.stage import Record, RowReader, Worker
from shotcaller.generators.base import UNAVAILABLE, Generator
from shotcaller.generators.openai import OpenAIGenerator
from shotcaller.generators.registry import create_generator
from shotcaller.iteration import group_indices_by_key
from shotcaller.orders.criteria import BOUNDS
from shotcaller.runtime import ModelRuntime

DRIVER_PARTITION_SELECTIONS = 4096


@dataclass(frozen=True)
class RetryPlan:
    """The rows of a finished partition that have an unavailable result, and their other results, which are kept."""

    kept_results: dict[int, list[Record]] = field(default_factory=dict)  # by row; each row to retry has an entry

    @classmethod
    def from_results(cls, finished: pa.Table) -> Self:
        """Return the plan for the result table `finished`."""
        retried_rows = finished.filter(pc.field("finish") == UNAVAILABLE)["row"].unique()
        kept_results: dict[int, list[Record]] = {row: [] for row in retried_rows.to_pylist()}
        for result in finished.filter(pc.field("row").isin(retried_rows)).to_pylist():
            if not _is_unavailable(result):
                kept_results[result["row"]].append(result)
        return cls(kept_results)

    @property
    def row_indices(self) -> list[int]:
        """The rows to retry, in ascending order."""
        return sorted(self.kept_results)

    def filter_selections(self, records: list[Record]) -> list[Record]:
        """Return the selection `records` whose variant has no kept result for their row."""
        kept_keys = {
            (row, _get_variant_index(result)) for row, results in self.kept_results.items() for result in results
        }
        return [record for record in records if (record["row"], _get_variant_index(record)) not in kept_keys]


class GenerateWorker(Worker):
    """Generates and grades an output for each selection that `read_selections` returns.

    Under a bound, only the best or the worst permutation of a query is kept. vLLM reserves memory for prompts of
    `max_prompt_tokens`.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        pool: Pool,
        queries: ExampleStore,
        read_selections: RowReader,
        runtime: ModelRuntime,
        max_prompt_tokens: int = 0,
    ) -> None:
        self.schema = build_result_schema(config, pool, queries)
        self.unavailable_count = 0  # of the results that this worker has yielded
        self._queries = queries
        self._read_selections = read_selections
        self._variants = config.seeded_variants
        self._retry_plan = RetryPlan()
        generator = _create_stage_generator(config, runtime, pool, max_prompt_tokens)
        self._evaluator = SelectionEvaluator(config, runtime, generator)

    @property
    def completion_count(self) -> int:
        """The number of completions that the generator has returned."""
        return self._evaluator.completion_count

    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yield the results of each query at `indices`, as soon as all of its variants have one."""
        selections = self._retry_plan.filter_selections(self._read_selections(indices).to_pylist())
        for results in self._evaluate_rows(indices, selections):
            self.unavailable_count += sum(_is_unavailable(result) for result in results)
            kept_results = self._retry_plan.kept_results.get(results[0]["row"], [])
            yield sorted(results + kept_results, key=_get_variant_index)

    def build_error_records(self, indices: Sequence[int], message: str) -> list[Record]:
        """Return a failed result with the error `message` for each variant and each query at `indices`."""
        selections = [record | {"error": message} for record in self._read_selections(indices).to_pylist()]
        return [result for results in self._evaluate_rows(indices, selections) for result in results]

    def is_final(self, records: list[Record]) -> bool:
        """Return whether none of `records` is unavailable, so that a rerun has nothing to retry for their row."""
        return not any(_is_unavailable(record) for record in records)

    def prepare_retry(self, finished: pa.Table) -> list[int]:
        """Return the rows of `finished` that have an unavailable result. Their other results are kept."""
        self._retry_plan = RetryPlan.from_results(finished)
        return self._retry_plan.row_indices

    def _evaluate_rows(self, indices: Sequence[int], selections: list[Record]) -> Iterator[list[Record]]:
        """Yield the results of each row as it finishes. `selections` belong to the queries at `indices`."""
        queries_by_row = dict(zip(indices, self._queries.fetch_examples(indices), strict=True))
        selection_indices_by_row = group_indices_by_key(record["row"] for record in selections)
        pending_counts = Counter(record["row"] for record in selections)
        pairs = [(record, queries_by_row[record["row"]]) for record in selections]
        for result in self._evaluator.evaluate_selections(pairs):
            row = result["row"]
            pending_counts[row] -= 1
            if not pending_counts[row]:
                yield self._reduce_permutations([selections[index] for index in selection_indices_by_row[row]])

    def _reduce_permutations(self, results: list[Record]) -> list[Record]:
        """Return one of a row's `results` for each variant: under a bound, the one with the best or worst score."""
        reduced_results = []
        for variant_index, indices in group_indices_by_key(map(_get_variant_index, results)).items():
            variant_results = [results[index] for index in indices]
            # A bound is unknown until every permutation has an output.
            unavailable_results = [result for result in variant_results if _is_unavailable(result)]
            choose_result = BOUNDS.get(self._variants[variant_index].criterion, max)
            reduced_results.append(choose_result(unavailable_results or variant_results, key=_get_score))
        return reduced_results


def get_driver_partition_size(config: ResolvedConfig, pool: Pool, selection_partition_size: int) -> int:
    """Return the rows in a partition of a generate stage that runs in the driver, at least `selection_partition_size`.

    A partition is large, because fewer requests are in flight at its end. All of its selections are held in memory.
    """
    variants = config.seeded_variants
    max_permutation_count = max(
        config.apply_variant(variant).count_permutations(pool) if variant.criterion in BOUNDS else 1
        for variant in variants
    )
    return max(selection_partition_size, DRIVER_PARTITION_SELECTIONS // (len(variants) * max_permutation_count))


def count_requests(config: ResolvedConfig, runtime: ModelRuntime, selection_records: list[Record]) -> Counter[str]:
    """Return the `calls` and the `prompt_tokens` that generating for `selection_records` in one batch would take."""
    counts = Counter(calls=0, prompt_tokens=0)
    for groups in SelectionEvaluator(config, runtime).group_requests(selection_records).values():
        counts["calls"] += len(groups)
        counts["prompt_tokens"] += sum(selection_records[indices[0]]["prompt_tokens"] for indices in groups)
    return counts


def get_output_token_limit(config: ResolvedConfig) -> int:
    """Return the most output tokens that one request of `config` allows, or 0 if there is no limit."""
    return OpenAIGenerator(config).output_token_limit if config.settings.is_hosted else config.max_new_tokens


def regrade_results(
    config: ResolvedConfig, runtime: ModelRuntime, queries: ExampleStore, results: pa.Table, schema: pa.Schema
) -> pa.Table:
    """Return the stored `results` of `queries`, graded by the grader of `config`, as a table with `schema`."""
    evaluator = SelectionEvaluator(config, runtime)
    pairs = zip(results.to_pylist(), queries.fetch_examples(results["row"].to_numpy()), strict=True)
    return pa.Table.from_pylist([evaluator.regrade_result(result, query) for result, query in pairs], schema)


def _create_stage_generator(
    config: ResolvedConfig, runtime: ModelRuntime, pool: Pool, max_prompt_tokens: int
) -> Generator | None:
    if config.settings.labels:
        return None
    if config.settings.engine == "vllm":
        from shotcaller.actors.vllm import VllmGenerator

        max_sequence_length = max_prompt_tokens + config.max_new_tokens
        prompt_builder = runtime.get_generator_prompt_builder(config)
        return VllmGenerator(config.generator_checkpoint, max_sequence_length, prompt_builder)
    return create_generator(config, runtime, pool)


def _get_variant_index(record: Record) -> int:
    return record.get("arm", 0)  # only a comparison has the column


def _get_score(result: Record) -> float:
    return result["score"]


def _is_unavailable(result: Record) -> bool:
    return result["finish"] == UNAVAILABLE

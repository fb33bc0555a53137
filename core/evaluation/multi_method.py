"""Selection with several methods at once, which share the model, the retrievers and the queries' embeddings."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from shotcaller.candidates import CandidateMask, TopKRetriever
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.config.variants import REGRESSION, MethodVariant
from shotcaller.data.example import Example
from shotcaller.embeddings.encoders import EncoderSet
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.execution.stage import Record
from shotcaller.pipeline.pipeline import SelectionPipeline
from shotcaller.pipeline.prompting import PromptFitter
from shotcaller.pipeline.query_state import MODEL_FAILED, QueryState
from shotcaller.pipeline.selection import Selection
from shotcaller.retrievers.registry import create_retriever
from shotcaller.runtime import ModelRuntime

if TYPE_CHECKING:
    from shotcaller.retrievers.answer_aware import AnswerAwareRetriever

type Cost = Counter[str]
"""The totals of `select_microseconds` and `select_tokens`."""


class MultiMethodPipeline:
    """Selects examples with each of `config.seeded_variants`. The constructor loads the models that they need.

    `retriever` replaces the retriever of a configuration that has one variant.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        runtime: ModelRuntime,
        pool_index: PoolIndex,
        retriever: TopKRetriever | None = None,
    ) -> None:
        self.config = config
        self._runtime = runtime
        self._pool_index = pool_index
        self._variants = config.seeded_variants
        self._mask = CandidateMask(pool_index.pool)
        self._encoders = EncoderSet(config, runtime)
        self._retrievers: dict[tuple[str, int, int], TopKRetriever] = {}
        self.pipelines = [
            SelectionPipeline(
                config.apply_variant(variant), runtime, pool_index.pool, retriever or self._get_retriever(variant)
            )
            for variant in self._variants
        ]
        if any(pipeline.config.settings.scores_prompts for pipeline in self.pipelines):
            runtime.get_engine(config.checkpoint)

    @property
    def searched_prompt_count(self) -> int:
        """The number of prompts that the order searches of all variants have scored."""
        return sum(pipeline.searched_prompt_count for pipeline in self.pipelines)

    def select_examples(self, queries: Sequence[Example]) -> list[list[Record]]:
        """Return the selection records of each of `queries`, in the order of the variants.

        Each record has the cost that its variant would have had for one query if it ran alone.
        """
        records_by_query: list[list[Record]] = [[] for _ in queries]
        encoding_costs = self._cache_query_embeddings(queries) if len(self._variants) > 1 else {}
        for variant_index, (variant, pipeline) in enumerate(zip(self._variants, self.pipelines, strict=True)):
            with self._measure_cost() as cost:
                if variant.title == REGRESSION:
                    selections_by_query = self._predict_labels(variant, queries)
                else:
                    selections_by_query = list(pipeline.select_examples(queries))
            for embedding_type in pipeline.config.embedding_types:
                cost.update(encoding_costs.get(embedding_type))
            variant_columns = {"arm": variant_index, "method": variant.name, "seed": variant.seed}
            cost_columns = {name: total / len(queries) for name, total in cost.items()}
            for records, selections in zip(records_by_query, selections_by_query, strict=True):
                records.extend(variant_columns | cost_columns | _build_record(selection) for selection in selections)
        return records_by_query

    def _get_retriever(self, variant: MethodVariant) -> TopKRetriever | None:
        """Return the retriever of `variant`, shared with the variants that differ only in their order or criterion."""
        config = self.config.apply_variant(variant)
        if not config.settings.shots and variant.title != REGRESSION:
            return None
        seed = variant.seed if variant.has_seeded_retriever else 0
        key = (variant.select, seed, config.settings.shots if variant.is_trained else 0)
        if key not in self._retrievers:
            self._retrievers[key] = create_retriever(config, self._runtime, self._pool_index, self._encoders)
        return self._retrievers[key]

    def _validate_queries(self, queries: Sequence[Example]) -> list[QueryState]:
        return PromptFitter(self.config, self._runtime).validate_queries(queries, self._mask)

    def _cache_query_embeddings(self, queries: Sequence[Example]) -> dict[str, Cost]:
        """Encode the valid `queries` once for all variants, and return the cost of each embedding type."""
        valid_queries = [state.query for state in self._validate_queries(queries) if not state.error]
        costs = {}
        for embedding_type in self.config.embedding_types:
            if valid_queries and embedding_type != "answers":
                with self._measure_cost() as cost:
                    self._encoders.get_encoder(embedding_type).cache_queries(valid_queries)
                costs[embedding_type] = cost
        return costs

    def _predict_labels(self, variant: MethodVariant, queries: Sequence[Example]) -> list[list[Selection]]:
        """Return, for each of `queries`, a selection with no prompt and the label that the regression predicts."""
        retriever = cast("AnswerAwareRetriever", self._get_retriever(variant))
        states = self._validate_queries(queries)
        valid_queries = [state.query for state in states if not state.error]
        labels = iter(retriever.predict_labels(valid_queries, self._mask) if valid_queries else ())
        selections_by_query = []
        for state in states:
            label = None if state.error else next(labels)
            selection = Selection(label=label) if label else Selection(error=state.error or MODEL_FAILED)
            selections_by_query.append([selection])
        return selections_by_query

    @contextmanager
    def _measure_cost(self) -> Iterator[Cost]:
        """Yield a counter that holds the cost of the `with` block after it ends."""
        cost: Cost = Counter()
        start_nanoseconds = time.perf_counter_ns()
        previous_token_count = self._runtime.computed_tokens
        yield cost
        cost["select_microseconds"] = (time.perf_counter_ns() - start_nanoseconds) // 1000
        cost["select_tokens"] = self._runtime.computed_tokens - previous_token_count


def _build_record(selection: Selection) -> Record:
    return selection.to_record() | {"prompt_tokens": len(selection.token_ids)}

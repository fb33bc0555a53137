"""The worker of the select stage."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from shotcaller.actors.schemas import build_selection_schema
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.example import Example
from shotcaller.data.store import ExampleStore
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.evaluation.multi_method import MultiMethodPipeline
from shotcaller.execution.stage import Record, Worker
from shotcaller.runtime import ModelRuntime

if TYPE_CHECKING:
    from shotcaller.actors.shard_search import MergedShardRetriever


class SelectWorker(Worker):
    """Selects examples for `queries`: one record for each variant or, under a bound, for each permutation.

    `retriever` provides the candidates that an earlier sharded search has stored.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        pool_index: PoolIndex,
        queries: ExampleStore,
        runtime: ModelRuntime,
        retriever: MergedShardRetriever | None = None,
    ) -> None:
        self.schema = build_selection_schema(config, pool_index.pool, queries)
        self._queries = queries
        self._shard_retriever = retriever
        self._pipeline = MultiMethodPipeline(config, runtime, pool_index, retriever)

    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yield the selection records of the queries at `indices`, all at once."""
        queries = self._queries.fetch_examples(indices)
        if self._shard_retriever:
            self._shard_retriever.load_results(indices, queries)
        yield self._build_records(indices, queries)

    def build_error_records(self, indices: Sequence[int], message: str) -> list[Record]:
        """Return a record with the error `message` for each variant and each query at `indices`."""
        queries = [Example(query.id, query.input, error=message) for query in self._queries.fetch_examples(indices)]
        return self._build_records(indices, queries)

    def _build_records(self, indices: Sequence[int], queries: list[Example]) -> list[Record]:
        records_by_query = self._pipeline.select_examples(queries)
        return [
            {"id": query.id, "row": index, "input": query.input, **record}
            for index, query, records in zip(indices, queries, records_by_query, strict=True)
            for record in records
        ]

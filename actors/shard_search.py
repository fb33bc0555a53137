"""GradS over a pool that is too large for one worker: encode the queries once, search each shard, and merge."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import safetensors.torch

from shotcaller.candidates import CandidateFilter, CandidateMask, Candidates, merge_candidates
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.example import Example, ExampleId
from shotcaller.data.store import ExampleStore
from shotcaller.embeddings.encoders import EncoderSet
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.embeddings.search import split_into_shards
from shotcaller.execution.stage import Record, RowReader, Worker
from shotcaller.hashing import CHECKSUM_PLACEHOLDER, embed_checksum
from shotcaller.pipeline.prompting import PromptFitter
from shotcaller.retrievers.context import RetrieverContext
from shotcaller.retrievers.grads import GradsQueryEncoder, GradsSearch
from shotcaller.retrievers.grads_shard import QueryEmbedding
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

FLOAT_LIST = pa.list_(pa.float32())
INDEX_LIST = pa.list_(pa.int64())


class QueryEncodeWorker(Worker):
    """Encodes `queries`. It also writes the attention matrices to `matrices_path`, so that searching needs no model."""

    schema = pa.schema(
        {"row": pa.int64(), "vector": FLOAT_LIST, "shift": FLOAT_LIST, "group": pa.string(), "copies": INDEX_LIST}
    )

    def __init__(
        self,
        config: ResolvedConfig,
        pool_index: PoolIndex,
        queries: ExampleStore,
        matrices_path: Location,
        runtime: ModelRuntime,
    ) -> None:
        self._queries = queries
        self._mask = CandidateMask(pool_index.pool)
        self._fitter = PromptFitter(config, runtime)
        self._encoder = GradsQueryEncoder(RetrieverContext(config, runtime, pool_index, EncoderSet(config, runtime)))
        if not matrices_path.exists():
            p, m = self._encoder.compute_attention_matrices()
            content = safetensors.torch.save({"p": p, "m": m}, {"checksum": CHECKSUM_PLACEHOLDER})
            matrices_path.write_bytes(embed_checksum(content))

    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yield the embeddings of the queries at `indices`. The columns of a query that failed are null."""
        states = self._fitter.validate_queries(self._queries.fetch_examples(indices), self._mask)
        valid_queries = {index: state.query for index, state in zip(indices, states, strict=True) if not state.error}
        embeddings = self._encoder.encode_queries(list(valid_queries.values()), self._mask) if valid_queries else []
        embedding_by_index = dict(zip(valid_queries, embeddings, strict=True))
        yield [{"row": index, **_serialize_embedding(embedding_by_index.get(index))} for index in indices]


class ShardSearchWorker(Worker):
    """Searches each of `shard_count` shards for each of `query_count` queries.

    The input index is `shard_index * query_count + query_index`, so all queries pass over a shard while it is loaded.
    """

    schema = pa.schema({"row": pa.int64(), "places": INDEX_LIST, "scores": FLOAT_LIST})

    def __init__(
        self,
        config: ResolvedConfig,
        pool_index: PoolIndex,
        read_query_embeddings: RowReader,
        query_count: int,
        shard_count: int,
        matrices_path: Location,
        runtime: ModelRuntime,
    ) -> None:
        self._config = config
        self._pool_index = pool_index
        self._read_query_embeddings = read_query_embeddings
        self._query_count = query_count
        self._shard_ranges = split_into_shards(len(pool_index.pool), shard_count)
        matrices = safetensors.torch.load(matrices_path.read_bytes())
        self._p = matrices["p"].to(config.checkpoint.device)
        self._m = matrices["m"].to(config.checkpoint.device)
        self._loaded_shards: dict[int, GradsSearch] = {}

    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yield the candidates for `indices`, which belong to one shard. They are null for a query that failed."""
        shard_search = self._load_shard(indices[0] // self._query_count)
        table = self._read_query_embeddings([index % self._query_count for index in indices])
        results = shard_search.search(_deserialize_embeddings(table), self._config.settings.top_k)
        yield [
            {"row": index, **_serialize_candidates(candidates)}
            for index, candidates in zip(indices, results, strict=True)
        ]

    def _load_shard(self, shard_index: int) -> GradsSearch:
        if shard_index not in self._loaded_shards:
            self._loaded_shards.clear()  # only one shard fits in memory
            shard_ranges = [self._shard_ranges[shard_index]]
            self._loaded_shards[shard_index] = GradsSearch(
                self._config, self._pool_index, self._p, self._m, shard_ranges
            )
        return self._loaded_shards[shard_index]


class MergedShardRetriever:
    """Replaces the retriever in the select stage, and merges the results of `ShardSearchWorker` instead."""

    def __init__(self, read_shard_results: RowReader, query_count: int, shard_count: int) -> None:
        self._read_shard_results = read_shard_results
        self._query_count = query_count
        self._shard_count = shard_count
        self._results_by_id: dict[ExampleId, list[Candidates]] = {}

    def load_results(self, indices: Sequence[int], queries: Sequence[Example]) -> None:
        """Read the results of every shard for `queries`, which are at `indices`. Call this before `search`."""
        shard_starts = [shard_index * self._query_count for shard_index in range(self._shard_count)]
        table = self._read_shard_results([start + index for start in shard_starts for index in indices])
        results_by_index = defaultdict(list)
        for record in table.to_pylist():
            if record["places"] is not None:
                candidates = dict(zip(record["places"], record["scores"], strict=True))
                results_by_index[record["row"] % self._query_count].append(candidates)
        self._results_by_id = {query.id: results_by_index[index] for index, query in zip(indices, queries, strict=True)}

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates | None]:
        """Return the `top_k` best candidates of each of `queries`, or None if a shard has no result for it.

        The shards have already applied the rules of `mask`.
        """
        shard_results = [self._results_by_id[query.id] for query in queries]
        return [
            merge_candidates(results, top_k) if len(results) == self._shard_count else None for results in shard_results
        ]


def _serialize_embedding(embedding: QueryEmbedding | None) -> Record:
    if embedding is None:
        return {}
    group, excluded_indices = embedding.candidate_filter
    return {"vector": embedding.vector, "shift": embedding.mean_shift, "group": group, "copies": excluded_indices}


def _deserialize_embeddings(table: pa.Table) -> list[QueryEmbedding | None]:
    rows = zip(
        table["vector"].to_numpy(),
        table["shift"].to_numpy(),
        table["group"].to_pylist(),
        table["copies"].to_numpy(),
        strict=True,
    )
    return [
        QueryEmbedding(vector, mean_shift, CandidateFilter(group, copies)) if isinstance(vector, np.ndarray) else None
        for vector, mean_shift, group, copies in rows
    ]


def _serialize_candidates(candidates: Candidates | None) -> Record:
    if candidates is None:
        return {}
    return {"places": list(candidates), "scores": list(candidates.values())}

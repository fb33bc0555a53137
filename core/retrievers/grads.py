"""The `grads` and `grads-literal` retrievers.

`grads` centers the embeddings on the means of the pool, scales them to unit length and uses signed scores.
`grads-literal` uses the raw embeddings and unsigned scores.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shotcaller.candidates import CandidateFilter, CandidateMask, Candidates
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.data.example import Example
from shotcaller.data.pool import Pool
from shotcaller.embeddings.encoders import GradsEncoder
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.embeddings.search import ShardedSearch, count_shards, split_into_shards
from shotcaller.engine.layers import merge_attention_heads
from shotcaller.iteration import map_in_threads
from shotcaller.retrievers.context import RetrieverContext
from shotcaller.retrievers.gradient_flow import GradientFlow
from shotcaller.retrievers.grads_shard import EPSILON, GradsShard, QueryEmbedding
from shotcaller.storage import MAX_CONCURRENT_READS

MIN_FP16_PREFILTER_ROWS = 2**15  # a float32 search of fewer rows takes negligible time
DEMONSTRATION_TEXT = 0  # indices into `GradsEncoder.get_example_texts`
QUERY_TEXT = 1


class GradsRetriever:
    """Ranks examples by the norm of the gradient that flows from each to the query through one attention layer.

    A pool that does not fit in memory is read again, one shard at a time, for each batch of queries.
    """

    def __init__(self, context: RetrieverContext) -> None:
        self._query_encoder = GradsQueryEncoder(context)
        shard_ranges = split_into_shards(len(context.pool), count_grads_shards(context.config, context.pool))
        p, m = self._query_encoder.compute_attention_matrices()
        self._search = GradsSearch(context.config, context.pool_index, p, m, shard_ranges)

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates | None]:
        """Return the `top_k` highest-scoring examples that `mask` allows for each of `queries`."""
        return self._search.search(self._query_encoder.encode_queries(queries, mask), top_k)


class GradsQueryEncoder:
    """The half of GradS that needs the model: it encodes queries and extracts the attention matrices."""

    def __init__(self, context: RetrieverContext) -> None:
        self._context = context
        self._embedding_type = _get_embedding_type(context.config)
        encoder = context.load_encoder(self._embedding_type)
        assert isinstance(encoder, GradsEncoder)
        self._encoder = encoder
        self._pool_means = context.pool_index.compute_means(self._embedding_type)

    def compute_attention_matrices(self) -> tuple[Tensor, Tensor]:
        """Return the matrices P and M of the encoder's layer, on the model's device."""
        model = self._context.runtime.get_engine(self._context.config.checkpoint).model
        p, m = merge_attention_heads(model, self._encoder.hidden_state_spec.layer)
        return p.to(model.device), m.to(model.device)

    def encode_queries(self, queries: Sequence[Example], mask: CandidateMask) -> list[QueryEmbedding | None]:
        """Return the embedding of each of `queries` with its filter from `mask`, or None where the model failed."""
        vectors = self._encoder.encode_queries(queries).cpu().numpy()
        filters = mask.get_filters(queries)
        # The copies of a query contain its answer, so they are excluded from the means that it is compared with.
        copy_arrays = [query_filter.excluded_indices for query_filter in filters if self._changes_means(query_filter)]
        copies_by_id = {id(copy_indices): copy_indices for copy_indices in copy_arrays}  # equal queries share an array
        adjusted_means = map_in_threads(self._compute_means_without, list(copies_by_id.values()), MAX_CONCURRENT_READS)
        means_by_id = dict(zip(copies_by_id, adjusted_means, strict=True))
        return [
            self._build_embedding(vector, query_filter, means_by_id.get(id(query_filter.excluded_indices)))
            for vector, query_filter in zip(vectors, filters, strict=True)
        ]

    def _changes_means(self, candidate_filter: CandidateFilter) -> bool:
        return not self._encoder.is_literal and 0 < len(candidate_filter.excluded_indices) < len(self._context.pool)

    def _compute_means_without(self, excluded_indices: np.ndarray) -> np.ndarray:
        pool_index = self._context.pool_index
        excluded_sums = pool_index.embeddings[self._embedding_type].compute_sums(excluded_indices)
        return (pool_index.sums[self._embedding_type] - excluded_sums) / (len(pool_index.pool) - len(excluded_indices))

    def _build_embedding(
        self, vector: np.ndarray, candidate_filter: CandidateFilter, adjusted_means: np.ndarray | None
    ) -> QueryEmbedding | None:
        if not np.isfinite(vector).all():
            return None
        if self._encoder.is_literal:
            return QueryEmbedding(vector, None, candidate_filter)
        means = self._pool_means
        mean_shift = None
        if adjusted_means is not None:
            means = adjusted_means
            mean_shift = (adjusted_means - self._pool_means)[DEMONSTRATION_TEXT].astype(np.float32)
        vector = vector - means[QUERY_TEXT].astype(np.float32)
        vector /= max(float(np.linalg.norm(vector)), EPSILON)
        return QueryEmbedding(vector, mean_shift, candidate_filter)


class GradsSearch:
    """The half of GradS that needs no model: it searches the `shard_ranges` of the pool with the matrices `p` and `m`.

    Every shard is centered on the mean of the whole pool, so the score of an example does not depend on its shard.
    """

    def __init__(
        self, config: ResolvedConfig, pool_index: PoolIndex, p: Tensor, m: Tensor, shard_ranges: Sequence[range]
    ) -> None:
        embedding_type = _get_embedding_type(config)
        is_centered = embedding_type == "grads"
        flow = GradientFlow(p, m, is_signed=is_centered, without=config.settings.without)
        pool_mean = torch.from_numpy(pool_index.compute_means(embedding_type)[DEMONSTRATION_TEXT]).to(p)
        uses_fp16_prefilter = _uses_fp16_prefilter(config, pool_index.pool)

        def load_shard(pool_indices: np.ndarray) -> GradsShard:
            vectors = p.new_empty(len(pool_indices), len(p))
            for positions, part_vectors in pool_index.embeddings[embedding_type].iter_vectors(pool_indices):
                vectors[torch.from_numpy(positions)] = torch.from_numpy(part_vectors).to(vectors.device)
            mean = pool_mean if is_centered else None
            return GradsShard(flow, vectors, pool_indices, mean, uses_fp16_prefilter=uses_fp16_prefilter)

        self._sharded_search = ShardedSearch(pool_index.pool, load_shard, shard_ranges)

    def search(self, queries: Sequence[QueryEmbedding | None], top_k: int) -> list[Candidates | None]:
        """Return the `top_k` best candidates of each of `queries`, or None for a query that is None."""
        valid_queries = [query for query in queries if query is not None]

        def search_rows(shard: GradsShard, rows: slice, batch_indices: list[int]) -> list[Candidates]:
            return shard.search([valid_queries[index] for index in batch_indices], rows, top_k)

        filters = [query.candidate_filter for query in valid_queries]
        results = iter(self._sharded_search.search(filters, top_k, search_rows))
        return [None if query is None else next(results) for query in queries]


def count_grads_shards(config: ResolvedConfig, pool: Pool) -> int:
    """Return the number of shards of `pool` at which each fits in the index memory of `config`."""
    bytes_per_value = 6 if _uses_fp16_prefilter(config, pool) else 4  # float32, and the prefilter's float16 copy
    values_per_row = config.checkpoint.hidden_size + 2  # the vector, its norm and its information term
    return count_shards(len(pool), bytes_per_value * values_per_row, config.index_memory_bytes)


def _uses_fp16_prefilter(config: ResolvedConfig, pool: Pool) -> bool:
    is_half_precision = config.checkpoint.device == "cuda" and config.checkpoint.dtype != "float32"
    return is_half_precision and len(pool) >= MIN_FP16_PREFILTER_ROWS and not config.settings.without


def _get_embedding_type(config: ResolvedConfig) -> str:
    (embedding_type,) = config.settings.retriever_spec.embedding_types
    return embedding_type

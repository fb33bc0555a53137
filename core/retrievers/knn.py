"""The `knn` retriever, on which the retrievers that rerank nearest neighbors are built."""

from collections.abc import Sequence
from functools import partial

from shotcaller.candidates import CandidateMask, Candidates
from shotcaller.data.example import Example
from shotcaller.embeddings.search import InnerProductSearch
from shotcaller.retrievers.context import RetrieverContext


class KnnRetriever:
    """Ranks examples by the cosine similarity of their sentence embeddings to that of the query."""

    def __init__(self, context: RetrieverContext) -> None:
        self.encoder = context.load_encoder("sentences")
        self.vector_search = InnerProductSearch(
            context.pool,
            partial(context.load_embeddings, "sentences"),
            context.pool_index.embeddings["sentences"].width,
            context.config.index_memory_bytes,
        )

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> Sequence[Candidates | None]:
        """Return the `top_k` nearest examples that `mask` allows for each of `queries`."""
        return self.find_nearest(queries, top_k, mask)

    def find_nearest(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates]:
        """Return the `top_k` nearest examples that `mask` allows for each of `queries`, before any reranking."""
        return self.vector_search.search(self.encoder.encode_queries(queries), mask.get_filters(queries), top_k)

"""Combines a pool with the stored embeddings of its examples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from shotcaller.data.pool import Pool
from shotcaller.embeddings.index import StoredEmbeddings


@dataclass(frozen=True)
class PoolIndex:
    """A pool and, by embedding type, the locations and the sums of its embeddings. It holds no vectors."""

    pool: Pool
    embeddings: Mapping[str, StoredEmbeddings] = field(default_factory=dict)
    sums: Mapping[str, np.ndarray] = field(default_factory=dict)
    withheld_indices: tuple[int, ...] = ()  # the copies of a job's queries, on which no retriever may be trained

    @classmethod
    def from_embeddings(
        cls, pool: Pool, embeddings: Mapping[str, StoredEmbeddings], errors: Mapping[int, str] | None = None
    ) -> Self:
        """Combine `pool` with its `embeddings`, without the examples whose pool indices are keys of `errors`."""
        if errors:
            keep_mask = np.isin(np.arange(len(pool)), list(errors), invert=True)
            embeddings = _select_subsets(embeddings, keep_mask)
            pool = pool.exclude_examples(errors)
        pool_indices = np.arange(len(pool))
        sums = {embedding_type: stored.compute_sums(pool_indices) for embedding_type, stored in embeddings.items()}
        return cls(pool, embeddings, sums)

    def subset(self, keep_mask: np.ndarray) -> Self:
        """Return the index of the examples for which `keep_mask` is true. It has no withheld examples."""
        return self.from_embeddings(self.pool.select_subset(keep_mask), _select_subsets(self.embeddings, keep_mask))

    def compute_means(self, embedding_type: str) -> np.ndarray:
        """Return the float64 means of the embeddings of `embedding_type`, as [vectors_per_row, width]."""
        return self.sums[embedding_type] / len(self.pool)


def _select_subsets(embeddings: Mapping[str, StoredEmbeddings], keep_mask: np.ndarray) -> dict[str, StoredEmbeddings]:
    return {embedding_type: stored.select_subset(keep_mask) for embedding_type, stored in embeddings.items()}

"""The `bm25` retriever."""

import re
from collections.abc import Sequence
from itertools import batched

import bm25s
import numpy as np
import torch

from shotcaller.candidates import CandidateMask, Candidates
from shotcaller.data.example import Example
from shotcaller.embeddings.top_k import find_top_candidates
from shotcaller.iteration import group_indices_by_key
from shotcaller.retrievers.context import RetrieverContext

MAX_SCORES_PER_BATCH = 2**22
UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese are matched by character
WORD_PATTERN = re.compile(f"[{UNSPACED_SCRIPTS}]|[^\\W{UNSPACED_SCRIPTS}]+")


def split_words(text: str) -> list[str]:
    """Split `text` into terms. Stop words and single letters are kept, since "who" and "where" often decide a label."""
    return WORD_PATTERN.findall(text.casefold()) or text.split()


class Bm25Retriever:
    """Ranks examples by the BM25 score of their retrieval text."""

    def __init__(self, context: RetrieverContext) -> None:
        vocabulary: dict[str, int] = {}
        word_ids = [
            [vocabulary.setdefault(word, len(vocabulary)) for word in split_words(example.retrieval_text)]
            for example in context.pool
        ]
        self._index = bm25s.BM25()
        self._index.index((word_ids, vocabulary), show_progress=False)

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates]:
        """Return the `top_k` highest-scoring examples that `mask` allows for each of `queries`."""
        results: dict[int, Candidates] = {}
        for query_indices in group_indices_by_key(query.group for query in queries).values():
            group_size = len(mask.get_group_indices(queries[query_indices[0]]))
            batch_size = max(1, MAX_SCORES_PER_BATCH // group_size)
            for batch_indices in batched(query_indices, batch_size, strict=False):
                batch = [queries[index] for index in batch_indices]
                results.update(zip(batch_indices, self._search_group(batch, top_k, mask), strict=True))
        return [results[index] for index in range(len(queries))]

    def _search_group(self, queries: list[Example], top_k: int, mask: CandidateMask) -> list[Candidates]:
        """Search for `queries`, which all have the same group."""
        group_indices = mask.get_group_indices(queries[0])
        score_rows = [self._index.get_scores(split_words(query.retrieval_text))[group_indices] for query in queries]
        scores = torch.from_numpy(np.stack(score_rows))
        excluded_indices = [query_filter.excluded_indices for query_filter in mask.get_filters(queries)]
        return find_top_candidates(lambda chunk: scores[:, chunk], group_indices, excluded_indices, top_k)

"""The GradS search over demonstration embeddings that are in the memory of a device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shotcaller.candidates import CandidateFilter, Candidates
from shotcaller.embeddings.top_k import ScoreFunction, build_candidates, find_top_positions, select_top_k
from shotcaller.engine.memory import copy_to_device
from shotcaller.iteration import group_indices_by_key
from shotcaller.retrievers.gradient_flow import GradientFlow, QueryTerms

CHUNK_ROWS = 4096
EPSILON = 1e-12
FP16_MAX_NORM = 64  # the longest vector is scaled to this, so every term of a score is well within the float16 range
FP16_EXTRA_CANDIDATES = 24  # that the prefilter keeps beyond `top_k`


@dataclass(frozen=True)
class QueryEmbedding:
    """All that a shard needs to search for one query, without the model."""

    vector: np.ndarray
    mean_shift: np.ndarray | None  # the change in the mean of the demonstrations when the query's copies are excluded
    candidate_filter: CandidateFilter


class GradsShard:
    """Searches `vectors`, the embeddings of the examples at `pool_indices`, with the scores of `flow`.

    If `mean` is not None, `vectors` is centered on it and scaled to unit length in place. If `uses_fp16_prefilter` is
    true, a search starts on a float16 copy, which a GPU multiplies many times as fast.
    """

    def __init__(
        self,
        flow: GradientFlow,
        vectors: Tensor,
        pool_indices: np.ndarray,
        mean: Tensor | None,
        *,
        uses_fp16_prefilter: bool,
    ) -> None:
        self.flow = flow
        self.vectors = vectors
        self.pool_indices = pool_indices
        self.norms = vectors.new_ones(len(vectors))  # after centering, and before scaling
        self.information = vectors.new_ones(len(vectors))
        chunks = [slice(start, start + CHUNK_ROWS) for start in range(0, len(vectors), CHUNK_ROWS)]
        for chunk in chunks:
            if mean is not None:
                vectors[chunk] -= mean
                self.norms[chunk] = torch.linalg.vector_norm(vectors[chunk], dim=1)
                vectors[chunk] /= self.norms[chunk, None].clamp(min=EPSILON**0.5)
            self.information[chunk] = flow.compute_information(vectors[chunk])

        self.fp16_vectors: Tensor | None = None
        if uses_fp16_prefilter:
            self._fp16_scale = FP16_MAX_NORM / torch.linalg.vector_norm(vectors, dim=1).max().clamp(min=EPSILON)
            self._fp16_information = (self.information * (self._fp16_scale / flow.p_norm) ** 2).half()
            self.fp16_vectors = torch.empty_like(vectors, dtype=torch.float16)
            for chunk in chunks:
                self.fp16_vectors[chunk] = vectors[chunk] * self._fp16_scale

    def search(self, queries: Sequence[QueryEmbedding], rows: slice, top_k: int) -> list[Candidates]:
        """Return the `top_k` best of the shard's `rows`, which belong to one group, for each of `queries`."""
        results: dict[int, Candidates] = {}
        indices_by_shift = group_indices_by_key(query.mean_shift is not None for query in queries)
        for has_mean_shift, batch_indices in indices_by_shift.items():
            batch = [queries[index] for index in batch_indices]
            if self.fp16_vectors is None or has_mean_shift:
                positions, scores = self._search_exactly(batch, rows, top_k)
            else:
                positions, scores = self._search_with_prefilter(batch, rows, top_k)
            batch_results = build_candidates(self.pool_indices[rows], positions, scores)
            results.update(zip(batch_indices, batch_results, strict=True))
        return [results[index] for index in range(len(queries))]

    def _search_exactly(self, queries: Sequence[QueryEmbedding], rows: slice, top_k: int) -> tuple[Tensor, Tensor]:
        """Search in float32. Either all `queries` have a mean shift, or none has."""
        terms = self._compute_query_terms(queries)
        mean_shifts = [query.mean_shift for query in queries if query.mean_shift is not None]
        if mean_shifts:
            shifts = copy_to_device(np.stack(mean_shifts), self.vectors.device)
            compute_scores = self._build_shifted_score_function(terms, shifts, rows)
        else:
            compute_scores = self._build_score_function(terms, self.vectors[rows], self.information[rows])
        return self._find_top_positions(compute_scores, queries, rows, top_k)

    def _search_with_prefilter(
        self, queries: Sequence[QueryEmbedding], rows: slice, top_k: int
    ) -> tuple[Tensor, Tensor]:
        """Search in float16, rescore the best rows in float32, and search again in float32 where that is in doubt."""
        terms = self._compute_query_terms(queries)
        positions, estimates = self._run_prefilter(queries, terms, rows, top_k + FP16_EXTRA_CANDIDATES)

        s, d_dot_c = (self.vectors[rows][positions] @ torch.stack([terms.b, terms.c], dim=2)).unbind(2)
        scores = self.flow.score(terms, s, d_dot_c, self.information[rows][positions])
        scores = scores.where(estimates.isfinite(), -torch.inf)
        max_errors = (scores - estimates).nan_to_num().abs().amax(dim=1)
        positions, scores = select_top_k(positions, scores, top_k)

        # A result is accepted if it leads every row that the prefilter discarded by more than the float16 error.
        is_certain = scores[:, -1] > estimates[:, -1] + 2 * max_errors
        uncertain_indices = (~is_certain).nonzero()[:, 0].tolist()
        if uncertain_indices:
            uncertain_queries = [queries[index] for index in uncertain_indices]
            positions[uncertain_indices], scores[uncertain_indices] = self._search_exactly(
                uncertain_queries, rows, top_k
            )
        return positions, scores

    def _run_prefilter(
        self, queries: Sequence[QueryEmbedding], terms: QueryTerms, rows: slice, top_k: int
    ) -> tuple[Tensor, Tensor]:
        """Return the positions of the `top_k` best `rows` in float16, and estimates of their float32 scores."""
        assert self.fp16_vectors is not None
        # A score is proportional to d, to b and to P, so scaling them does not change the ranking of any query.
        b_norms = terms.b_squared_norm.sqrt().clamp(min=EPSILON)
        scaled_terms = QueryTerms(
            b=(terms.b / b_norms).half(),
            c=(terms.c / (b_norms * self.flow.p_norm**2)).half(),
            b_squared_norm=torch.ones_like(b_norms).half(),
        )
        compute_scores = self._build_score_function(scaled_terms, self.fp16_vectors[rows], self._fp16_information[rows])
        positions, scaled_scores = self._find_top_positions(compute_scores, queries, rows, top_k)
        return positions, scaled_scores * (b_norms * self.flow.p_norm / self._fp16_scale)

    def _build_score_function(self, terms: QueryTerms, vectors: Tensor, information: Tensor) -> ScoreFunction:
        factors = torch.stack([terms.b, terms.c])

        def compute_scores(chunk: slice) -> Tensor:
            s, d_dot_c = factors @ vectors[chunk].T
            return self.flow.score(terms, s, d_dot_c, information[chunk])

        return compute_scores

    def _build_shifted_score_function(self, terms: QueryTerms, shifts: Tensor, rows: slice) -> ScoreFunction:
        """Score each query as if the vectors were centered on a mean that is its row of `shifts` from the pool's."""
        vectors = self.vectors[rows]
        norms = self.norms[rows]
        information = self.information[rows]
        factors = torch.stack([terms.b, terms.c, shifts, shifts @ self.flow.p_gram])
        shift_products = (factors * shifts).sum(-1, keepdim=True)

        def compute_scores(chunk: slice) -> Tensor:
            # Undo the scaling of d, expand each term of the score of (d - shift), and scale that to unit length.
            products = factors @ vectors[chunk].T
            products *= norms[chunk]
            squared_norms = norms[chunk].square()
            scales = (squared_norms - 2 * products[2] + shift_products[2]).clamp_(min=EPSILON).rsqrt_()
            shifted_information = information[chunk] * squared_norms - 2 * products[3] + shift_products[3]
            s, d_dot_c = (products[:2] - shift_products[:2]) * scales
            return self.flow.score(terms, s, d_dot_c, shifted_information * scales.square())

        return compute_scores

    def _find_top_positions(
        self, compute_scores: ScoreFunction, queries: Sequence[QueryEmbedding], rows: slice, top_k: int
    ) -> tuple[Tensor, Tensor]:
        excluded_indices = [query.candidate_filter.excluded_indices for query in queries]
        return find_top_positions(compute_scores, self.pool_indices[rows], excluded_indices, top_k, self.vectors.device)

    def _compute_query_terms(self, queries: Sequence[QueryEmbedding]) -> QueryTerms:
        query_vectors = copy_to_device(np.stack([query.vector for query in queries]), self.vectors.device)
        return self.flow.compute_query_terms(query_vectors)

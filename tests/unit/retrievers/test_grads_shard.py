from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support import models

from shotcaller.candidates import CandidateFilter
from shotcaller.retrievers.gradient_flow import GradientFlow
from shotcaller.retrievers.grads_shard import GradsShard, QueryEmbedding


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=models.requires_gpu)])
@pytest.mark.parametrize("is_centered", [True, False])
@pytest.mark.parametrize("noise_scale", [1, 1e-3])
def test_the_fp16_prefilter_selects_as_the_exact_search(device, is_centered, noise_scale, monkeypatch):
    """With little noise, the vectors form clusters whose members float16 cannot distinguish."""
    draw_normal = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
    flow = GradientFlow(*draw_normal(2, 64, 64), is_signed=is_centered)
    pool_indices = np.arange(0, 6000, 2)
    vectors = 300 * (draw_normal(30, 64).repeat(100, 1) + noise_scale * draw_normal(3000, 64))
    mean = draw_normal(64) if is_centered else None
    exact_shard = GradsShard(flow, vectors.clone(), pool_indices, mean, uses_fp16_prefilter=False)
    prefiltered_shard = GradsShard(flow, vectors.clone(), pool_indices, mean, uses_fp16_prefilter=True)

    query_vectors = 50 * draw_normal(40, 64).cpu().numpy()
    queries = [QueryEmbedding(vector, None, CandidateFilter(None, np.arange(0))) for vector in query_vectors]
    queries += [
        replace(query, candidate_filter=CandidateFilter(None, np.array(list(best_candidates))))
        for query, best_candidates in zip(queries, exact_shard.search(queries, slice(None), 2), strict=True)
    ]

    fallback_queries = []
    search_exactly = prefiltered_shard._search_exactly

    def record_fallback(batch, rows, top_k):
        fallback_queries.extend(batch)
        return search_exactly(batch, rows, top_k)

    monkeypatch.setattr(prefiltered_shard, "_search_exactly", record_fallback)
    has_near_ties = noise_scale < 1
    for rows in (slice(100, 110), slice(None)):
        fallback_queries.clear()
        results = prefiltered_shard.search(queries, rows, 3)
        for actual, expected in zip(results, exact_shard.search(queries, rows, 3), strict=True):
            assert list(actual.values()) == pytest.approx(list(expected.values()), rel=2e-6)
            assert list(actual) == list(expected) or has_near_ties
    if has_near_ties:
        assert len(fallback_queries) > 40
    else:
        assert not fallback_queries

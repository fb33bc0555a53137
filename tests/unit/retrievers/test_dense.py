import gc
import math
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse
import torch
from support.retrieval import build_grouped_pool

from shotcaller.candidates import CandidateMask
from shotcaller.data.example import Example
from shotcaller.errors import ShotcallerError
from shotcaller.plugins import Plugin
from shotcaller.retrievers import dense
from shotcaller.retrievers.dense import DenseScoreAdapter

QUERY = Example("q", "query", group="a")
MATRIX_CONVERTERS = {
    "lists": lambda rows: rows,
    "tuples": lambda rows: tuple(map(tuple, rows)),
    "float16": lambda rows: np.array(rows, np.float16),
    "float64": np.array,
    "array rows": lambda rows: list(np.array(rows)),
    "tensor": lambda rows: torch.tensor(rows, requires_grad=True),
    "bfloat16": lambda rows: torch.tensor(rows, dtype=torch.bfloat16),
    "tensor rows": lambda rows: list(torch.tensor(rows, requires_grad=True)),
    "sparse tensor": lambda rows: torch.tensor(rows).to_sparse(),
    "csr_matrix": scipy.sparse.csr_matrix,
    "coo_array": scipy.sparse.coo_array,
}


@dataclass
class FunctionRetriever:
    """Scores with the function `score`. As a dataclass with equality, it is not hashable."""

    score: object

    def fit(self, examples):
        self.examples = examples


class ExactMatchRetriever:
    """Scores 1 for the input "apple", wherever that is in the pool on which it was last fitted."""

    def __init__(self):
        self.fit_count = 0

    def fit(self, examples):
        self.fit_count += 1
        self.inputs = [example.input for example in examples]
        if "invalid" in self.inputs:
            raise KeyError("invalid")

    def score(self, queries):
        threading.Event().wait(1e-4)  # lets another thread run
        return [[text == "apple" for text in self.inputs] for _ in queries]


def build_pool(*inputs):
    return build_grouped_pool(inputs, "a" * len(inputs))


def search_scores(scores, top_k=3):
    """Return the candidates of one query among three examples, given the result `scores` of the retriever."""
    pool = build_pool("apple", "river", "stone")
    adapter = DenseScoreAdapter(FunctionRetriever(lambda queries: scores), pool)
    (candidates,) = adapter.search([QUERY], top_k, CandidateMask(pool))
    return candidates


def find_best_index(adapter, pool):
    ((index,),) = adapter.search([QUERY], 1, CandidateMask(pool))
    return index


@pytest.mark.parametrize("matrix_type", MATRIX_CONVERTERS)
@pytest.mark.parametrize("seed", range(6))
def test_the_adapter_equals_a_stable_sort_of_the_eligible_examples(seed, matrix_type, monkeypatch):
    rng = random.Random(f"{seed} {matrix_type}")
    monkeypatch.setattr(dense, "MAX_SCORES_PER_BATCH", rng.randint(1, 200))
    texts = ["apple", "Apple ", "river", "stone", "cloud", "tiger"]
    pool_size = rng.randint(1, 30)
    pool = build_grouped_pool(rng.choices(texts, k=pool_size), rng.choices("ab", k=pool_size))
    queries = [Example(number, rng.choice([*texts, "new"]), group=rng.choice("abc")) for number in range(12)]
    scores = [rng.choices([-math.inf, -2.5, -0.0, 0.0, 1.0, 8.0], k=pool_size) for _ in queries]
    top_k = rng.randint(1, 10)

    def score_queries(batch):
        assert len(batch) == 1 or len(batch) * pool_size <= dense.MAX_SCORES_PER_BATCH
        return MATRIX_CONVERTERS[matrix_type]([scores[query.id] for query in batch])

    results = DenseScoreAdapter(FunctionRetriever(score_queries), pool).search(queries, top_k, CandidateMask(pool))

    for query, query_scores, candidates in zip(queries, scores, results, strict=True):
        eligible_items = [
            (index, score)
            for index, (example, score) in enumerate(zip(pool, query_scores, strict=True))
            if example.group == query.group
            and example.input.strip().lower() != query.input.strip().lower()
            and score != -math.inf
        ]
        assert list(candidates.items()) == sorted(eligible_items, key=lambda item: -item[1])[:top_k]


@pytest.mark.parametrize(
    "scores",
    [
        np.array([[1, 1 + 1e-12, 1 - 1e-12]]),
        np.array([[1e-320, 2e-320, 0]]),
        np.array([[1e300, 2e300, -1e300]]),
        np.array([[2**62, 2**62 + 1, -(2**63)]]),
        np.array([[2**64 - 2, 2**64 - 1, 0]], np.uint64),
        torch.tensor([[2**62, 2**62 + 1, 0]]),
        [[10**400, 10**400 + 1, 0]],
        [[2**62, 2**62 + 1, 0.5]],
        [[2**63, 2**63 + 1, -1]],
        [[1e308, math.inf, 0]],
        [[False, True, False]],
    ],
    ids=lambda scores: repr(scores)[:40],
)
def test_scores_are_compared_without_rounding_and_reported_as_finite_floats(scores):
    candidates = search_scores(scores)
    assert list(candidates) == [1, 0, 2]
    assert all(type(score) is float and np.isfinite(np.float32(score)) for score in candidates.values())
    assert list(search_scores(scores, top_k=1)) == [1]


def test_the_array_of_the_retriever_is_not_modified():
    pool = build_grouped_pool(["query", "river", "stone"], "aab")
    scores = np.array([[3.0, 2.0, 1.0]])
    scores.flags.writeable = False
    adapter = DenseScoreAdapter(FunctionRetriever(lambda queries: scores), pool)
    assert adapter.search([QUERY], 3, CandidateMask(pool)) == [{1: 2.0}]


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([1, 2, 3], r"the shape \(3,\), but expected \(1, 3\)"),
        (np.ones((3, 1)), r"the shape \(3, 1\), but expected \(1, 3\)"),
        ([], r"the shape \(0,\)"),
        ([[1, math.nan, 3]], "NaN for query 'q' and example 1"),
        ([[10**400, 1, math.nan]], "NaN for query 'q' and example 2"),
        (None, "NoneType that is not a matrix of numbers"),
        ([[1, None, 3]], "contains a value of type NoneType"),
        ([["1", "2", "3"]], "not a matrix of numbers"),
        ([[1, 2, 3], [1]], "not a matrix of numbers"),
        (np.ones((1, 3), complex), "its dtype is complex128"),
        ({0: 1.0}, "dict that is not a matrix of numbers"),
    ],
)
def test_invalid_scores_raise_an_error_that_names_the_retriever(scores, message):
    with pytest.raises(ShotcallerError, match=f"score method of `select='FunctionRetriever'` returned .*{message}"):
        search_scores(scores)


def test_the_retriever_receives_the_pool_with_answers_and_queries_without():
    pool = build_pool("apple", "river")
    received_queries = []

    def score_queries(queries):
        received_queries.extend(queries)
        return [[0, 0]]

    retriever = FunctionRetriever(score_queries)
    query = QUERY._replace(output="secret", gold="secret", record_json='{"output": "secret"}')
    DenseScoreAdapter(retriever, pool).search([query], 1, CandidateMask(pool))

    examples = retriever.examples
    assert [(example.id, example.input, example.output, example.group) for example in examples] == [
        (0, "apple", "answer 0", "a"),
        (1, "river", "answer 1", "a"),
    ]
    assert len(examples) == 2
    assert examples[-1].input == examples[1:][0].input == "river"
    assert examples[0].record["team"] == "a"
    (received,) = received_queries
    assert (received.id, received.input, received.group) == ("q", "query", "a")
    assert (received.output, received.gold, received.record) == (None, None, None)


def test_a_shared_retriever_is_fitted_again_only_when_the_pool_changes():
    retriever = ExactMatchRetriever()
    first_pool = build_pool("apple", "river")
    second_pool = build_pool("river", "apple")
    first_adapter = DenseScoreAdapter(retriever, first_pool)
    second_adapter = DenseScoreAdapter(retriever, second_pool)
    assert find_best_index(second_adapter, second_pool) == 1
    assert retriever.fit_count == 2
    assert [find_best_index(first_adapter, first_pool) for _ in range(2)] == [0, 0]
    assert retriever.fit_count == 3


def test_threads_that_share_a_retriever_get_the_results_of_their_own_pools():
    retriever = ExactMatchRetriever()

    def search_repeatedly(pool):
        adapter = DenseScoreAdapter(retriever, pool)
        return {find_best_index(adapter, pool) for _ in range(50)}

    pools = [build_pool("apple", "river"), build_pool("river", "apple")]
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(search_repeatedly, pools)) == [{0}, {1}]


def test_a_failed_fit_names_the_plugin_and_does_not_corrupt_another_adapter():
    retriever = ExactMatchRetriever()
    plugin = Plugin.from_value("select", retriever)
    pool = build_pool("river", "apple")
    adapter = DenseScoreAdapter(retriever, pool, plugin)
    with pytest.raises(ShotcallerError, match=r"select=.*ExactMatchRetriever.* failed \(KeyError: 'invalid'\)"):
        DenseScoreAdapter(retriever, build_pool("apple", "invalid"), plugin)
    assert find_best_index(adapter, pool) == 1


def test_a_retriever_is_released_with_its_last_adapter():
    retriever = ExactMatchRetriever()
    reference = weakref.ref(retriever)
    DenseScoreAdapter(retriever, build_pool("apple"))
    del retriever
    gc.collect(0)
    assert reference() is None

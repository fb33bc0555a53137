"""Tests a user's retriever through `Selector`."""

import inspect
from functools import partial

import pytest
from support import data
from support.retrieval import select_ids

from shotcaller import Selector, ShotcallerError

POOL = data.convert_pairs(("a", "1"), ("bb", "2"), ("ccc", "3"), ("dddd", "4"))


class LengthRetriever:
    """Prefers the examples whose inputs are closest in length to the query."""

    def fit(self, examples):
        self.lengths = [len(example.input) for example in examples]

    def score(self, queries):
        return [[-abs(len(query.input) - length) for length in self.lengths] for query in queries]


class UnfittableRetriever:
    def score(self, queries):
        return []


class FailingRetriever(LengthRetriever):
    def score(self, queries):
        raise RuntimeError("the service is unavailable")


@pytest.fixture
def create_selector(tiny_model_path):
    return partial(Selector, model=tiny_model_path, shots=2)


def test_a_retriever_can_be_an_object_a_class_or_a_file(create_selector, tmp_path):
    source_path = tmp_path / "retriever.py"
    source_path.write_text(inspect.getsource(LengthRetriever))
    for select in (LengthRetriever(), LengthRetriever, f"{source_path}:LengthRetriever"):
        # The second query has a copy in the pool, and its other two nearest examples tie.
        assert select_ids(create_selector(POOL, select=select), ["xxxx", "bb"]) == [[2, 3], [2, 0]]


def test_two_selectors_can_share_one_retriever(create_selector):
    selector = create_selector(POOL, select=LengthRetriever())
    reversed_selector = selector.with_pool(POOL[::-1])
    assert select_ids(selector, ["xxxx"]) == [[2, 3]]
    assert select_ids(reversed_selector, ["xxxx"]) == [[1, 0]]


def test_a_retriever_without_fit_is_rejected(create_selector):
    with pytest.raises(ShotcallerError, match=r"`fit` and `score`, got .*UnfittableRetriever"):
        create_selector(POOL, select=UnfittableRetriever())


def test_an_exception_of_the_retriever_is_the_cause_of_the_error(create_selector):
    selector = create_selector(POOL, select=FailingRetriever())
    with pytest.raises(ShotcallerError, match=r"FailingRetriever.*the service is unavailable") as error_info:
        selector.select(["x"])
    assert isinstance(error_info.value.__cause__, RuntimeError)

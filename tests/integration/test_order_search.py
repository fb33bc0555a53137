import pytest
from support import data, models

from shotcaller import Selector, ShotcallerError
from shotcaller.orders.permutations import SEARCHES


def build_prompt(pool, permutation, query):
    demonstrations = [f"Input: {pool[index]['input']}\nOutput: {pool[index]['output']}" for index in permutation]
    return "\n\n".join([*demonstrations, f"Input: {query}\nOutput:"])


@pytest.fixture(scope="module")
def reference_model(tiny_model_path):
    return models.load_reference_model(tiny_model_path)


@pytest.mark.parametrize("order", SEARCHES)
@pytest.mark.parametrize("select", ["grads", "bm25", "random"])
def test_a_search_equals_brute_force(tiny_model_path, reference_model, order, select):
    pool = data.make_records(12)
    queries = data.make_inputs(3)
    model, tokenizer = reference_model
    rankings = Selector(pool, model=tiny_model_path, select=select, shots=4).select(queries)
    selector = Selector(pool, model=tiny_model_path, select=select, order=order, shots=3, candidates=4)
    for query, ranking, selection in zip(queries, rankings, selector.select(queries), strict=True):
        entropies = {}
        for permutation in SEARCHES[order](ranking.demo_ids[::-1], 3, 0):
            token_ids = tokenizer.encode(build_prompt(pool, permutation, query))
            entropies[permutation] = models.compute_reference_entropy(model, token_ids)
        best = min(entropies, key=entropies.get)
        assert selection.demo_ids == list(best)
        assert selection.entropy == pytest.approx(entropies[best], abs=1e-4)
        assert selection.prompt == build_prompt(pool, best, query)
        assert selection.token_ids == tokenizer.encode(selection.prompt)


def test_entropy_is_computed_at_the_digit_not_the_space():
    pool = data.make_records(4, labels="01")
    (selection,) = Selector(pool, model=models.SMOL, select="bm25", order="first").select(["lamp"])
    model, tokenizer = models.load_reference_model(models.SMOL)
    assert selection.token_ids == tokenizer.encode(selection.prompt + " 0")[:-1]
    assert selection.token_ids == tokenizer.encode(selection.prompt + " ")
    assert selection.entropy == pytest.approx(models.compute_reference_entropy(model, selection.token_ids), abs=1e-3)
    assert abs(selection.entropy - models.compute_reference_entropy(model, selection.token_ids[:-1])) > 0.1


def test_a_search_scores_the_prompts_that_fit(tiny_model_path, reference_model):
    settings = {"select": "bm25", "order": "exhaustive", "context": 48, "max_new_tokens": 4}
    model, _ = reference_model
    for selection in Selector(data.make_records(10), model=tiny_model_path, **settings).select(data.make_inputs(5)):
        assert selection.dropped_ids
        assert not set(selection.dropped_ids) & set(selection.demo_ids)
        assert len(selection.token_ids) <= 44
        expected_entropy = models.compute_reference_entropy(model, selection.token_ids)
        assert selection.entropy == pytest.approx(expected_entropy, abs=1e-4)


def test_an_oversized_search_is_rejected_with_its_size(forbid_model_loading):
    with pytest.raises(ShotcallerError, match=r"235,989,936,000 orders.*first'` \(30\).*first-last'` \(870\)"):
        Selector(data.make_records(30), order="exhaustive", shots=8, candidates=30)


@pytest.mark.parametrize("criterion", ["ideal", "dumb"])
def test_bounds_cannot_select(criterion, forbid_model_loading):
    with pytest.raises(ShotcallerError, match="gold answers"):
        Selector(data.make_records(6), order="first", criterion=criterion)


def test_entropy_is_rejected_for_a_thinking_model(reasoning_model_path, forbid_model_loading):
    with pytest.raises(ShotcallerError, match="first-token entropy"):
        Selector(data.make_records(6), model=reasoning_model_path, order="first", thinking=True)

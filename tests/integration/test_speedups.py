"""The engine's optimisations, as `Selector` uses them. Work is counted in tokens, not in time."""

import pytest
from support import data, models

from shotcaller import Selector, ShotcallerError


def select_and_count_tokens(selector, query):
    initial_count = selector._runtime.computed_tokens
    (selection,) = selector.select([query])
    return selection, selector._runtime.computed_tokens - initial_count


@pytest.mark.parametrize(("pool_size", "settings"), [(5, {}), (30, {"instruction": "Name the colour. " * 40})])
def test_a_prefix_of_all_prompts_is_computed_once_across_calls(tiny_model_path, pool_size, settings):
    def create_selector():
        return Selector(data.make_records(pool_size), model=tiny_model_path, select="bm25", order="first", **settings)

    query, earlier_query = data.make_inputs(2)
    selector = create_selector()
    _, first_token_count = select_and_count_tokens(selector, earlier_query)
    selection, second_token_count = select_and_count_tokens(selector, query)

    assert second_token_count < first_token_count - 100
    model, _ = models.load_reference_model(tiny_model_path)
    assert selection.entropy == pytest.approx(models.compute_reference_entropy(model, selection.token_ids), abs=1e-4)
    assert [selection] == create_selector().select([query])  # Earlier calls do not change a single bit.


def test_fp8_has_a_separate_index(tiny_model_path, tmp_path):
    for fp8 in (False, True):
        Selector(data.make_records(4), model=tiny_model_path, index=tmp_path, fp8=fp8)
    assert len(list(tmp_path.iterdir())) == 2


def test_fp8_rejects_a_model_outside_the_llama_family():
    with pytest.raises(ShotcallerError, match="`fp8=True` needs a Llama"):
        Selector(data.make_records(4), model=models.GPT2, fp8=True)

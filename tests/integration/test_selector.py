import datetime
import math
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pandas as pd
import pytest
from support import custom_objects, data, models

from shotcaller import Selector, ShotcallerError
from shotcaller.config.retriever_specs import RETRIEVERS
from shotcaller.retrievers.bm25 import split_words

every_retriever = pytest.mark.parametrize("select", [*RETRIEVERS, custom_objects.OverlapRetriever])


@pytest.fixture
def create_selector(tiny_model_path, monkeypatch):
    """Creates a selector on the tiny model, with little training."""
    monkeypatch.setattr("shotcaller.retrievers.topick.TRAINING_STEPS", 5)
    monkeypatch.setattr("shotcaller.retrievers.genicl.MARKER", "<task-0>")
    return partial(Selector, model=tiny_model_path, train_budget=16)


@every_retriever
@pytest.mark.parametrize("order", ["ranked", "first"])
def test_a_query_never_sees_itself(create_selector, select, order):
    pool = data.convert_pairs(("2+2", "4"), ("3+3", "6"), ("4+4", "8"))
    (selection,) = create_selector(pool, select=select, order=order, shots=2).select(["2+2 "])
    assert (sorted(selection.demo_ids), selection.copies) == ([1, 2], 1)


@every_retriever
def test_fifty_copies_do_not_displace_the_other_rows(create_selector, select):
    copies = [("What  is it?" if index % 2 else " what is it?", f"answer {index}") for index in range(50)]
    pool = data.convert_pairs(*copies) + data.make_records(3)
    (selection,) = create_selector(pool, select=select).select(["What is it?"])
    assert sorted(selection.demo_ids) == [50, 51, 52]


@every_retriever
def test_a_pool_of_only_copies_gives_zero_shots(create_selector, select):
    selector = create_selector(data.convert_pairs(("a", "b")), select=select, order="first", shots=1)
    assert selector.select(["a"])[0].prompt == "Input: a\nOutput:"


@every_retriever
@pytest.mark.parametrize("order", ["ranked", "first-last"])
def test_groups_never_mix(create_selector, select, order):
    pool = [record | {"customer": "large"} for record in data.make_records(9)]
    pool[4]["customer"] = "small"
    selector = create_selector(pool, select=select, order=order, group="customer")
    queries = [{"input": pool[4]["input"] + " too", "customer": name} for name in ("large", "small", "new", None)]
    large, small, new, unnamed = selector.select(queries)
    assert len(large.demo_ids) == 3
    assert 4 not in large.demo_ids
    assert small.demo_ids == [4]
    assert (new.prompt, new.error) == (None, "the pool has no rows in the group 'new'")
    assert "'customer', is empty" in unnamed.error
    with pytest.raises(ShotcallerError, match="customer"):
        selector.select(["no group"])


@every_retriever
@pytest.mark.parametrize("order", ["random", "first"])
def test_selections_do_not_depend_on_batching(create_selector, select, order):
    selector = create_selector(data.make_records(30), select=select, order=order)
    queries = data.make_inputs(8)
    with ThreadPoolExecutor(4) as executor:
        unbatched_ids = list(executor.map(lambda query: selector.select([query])[0].demo_ids, queries))
    assert [selection.demo_ids for selection in selector.select(queries[::-1])] == unbatched_ids[::-1]


def test_selectors_from_with_pool_share_the_engine_and_its_lock(create_selector):
    create_selector(data.make_records(5))  # so that the next selector has nothing to encode
    first = create_selector(data.make_records(5))
    pipelines = [selector._pipeline for selector in (first, first.with_pool(data.make_records(5)))]
    engines = [pipeline.runtime.get_engine(pipeline.config.checkpoint) for pipeline in pipelines]
    assert engines[0] is engines[1]
    assert pipelines[0].runtime.model_lock is pipelines[1].runtime.model_lock


@pytest.mark.parametrize("select", ["bm25", custom_objects.OverlapRetriever])
def test_ties_go_to_the_earlier_row(create_selector, select):
    pool = data.convert_pairs(("far away", "z"), ("same words", "a"), ("words same", "b"), ("same words", "c"))
    assert create_selector(pool, select=select, shots=2).select(["same"])[0].demo_ids == [2, 1]


def test_random_selections_are_uniform_and_follow_the_seed(create_selector):
    def select_ids(seed):
        selector = create_selector(data.make_records(6), select="random", seed=seed)
        return [selection.demo_ids for selection in selector.select(data.make_inputs(600))]

    demo_ids = select_ids(0)
    assert demo_ids == select_ids(0) != select_ids(1)
    assert all(70 < count < 130 for count in Counter(ids[-1] for ids in demo_ids).values())


def test_bm25_equals_its_formula(create_selector):
    pool = data.make_records(30)
    documents = [record["input"].split() for record in pool]
    mean_length = sum(map(len, documents)) / len(documents)

    def score_term(word, document):
        document_frequency = sum(word in other for other in documents)
        term_frequency = document.count(word)
        idf = math.log(1 + (len(documents) - document_frequency + 0.5) / (document_frequency + 0.5))
        return idf * term_frequency / (term_frequency + 1.5 * (0.25 + 0.75 * len(document) / mean_length))

    scores = [sum(score_term(word, document) for word in ("tiger", "lamp", "tiger")) for document in documents]
    known, unknown = create_selector(pool, select="bm25").select(["Tiger, lamp and tiger?", "???"])
    assert known.scores == pytest.approx(sorted(scores)[-3:], rel=1e-5)
    assert known.scores == pytest.approx([scores[index] for index in known.demo_ids], rel=1e-5)
    assert unknown.demo_ids == [2, 1, 0]
    assert split_words("我的卡 a b") == ["我", "的", "卡", "a", "b"]


@every_retriever
def test_a_repeated_row_is_shown_once_and_pools_are_independent(create_selector, select):
    first = create_selector(data.make_records(3) * 2, select=select)
    second = create_selector(data.convert_pairs(("x", "1"), ("y", "2"), ("z", "3")), select=select)
    assert sorted(first.select(["q"])[0].demo_ids) == [0, 1, 2]
    assert "Input: x\n" in second.select(["q"])[0].prompt
    assert "Input: x\n" not in first.select(["q"])[0].prompt


@pytest.mark.parametrize("order", ["ranked", "exhaustive"])
def test_zero_shots_need_no_weights(create_selector, order, forbid_model_loading):
    (selection,) = create_selector(data.make_records(3), shots=0, order=order).select(["q"])
    assert (selection.demo_ids, selection.prompt) == ([], "Input: q\nOutput:")


def test_one_shot_and_no_queries(create_selector):
    selector = create_selector(data.make_records(3), shots=1, order="first-last")
    assert len(selector.select(["q"])[0].demo_ids) == 1
    assert selector.select([]) == []


def test_queries_may_be_a_frame_or_a_column(create_selector):
    selector = create_selector(data.make_records(9), select="bm25")
    frame = pd.DataFrame(data.make_records(2, seed=1))
    assert selector.select(frame) == selector.select(frame["input"]) == selector.select(frame["input"].tolist())


def test_records_are_the_users_rows_in_prompt_order(create_selector):
    extra_columns = {"added": datetime.date(2020, 1, 2), "tags": ["a"]}
    pool = [record | extra_columns | {"rank": index} for index, record in enumerate(data.make_records(9))]
    (selection,) = create_selector(pool, select="bm25", order="random").select(["tiger lamp"])
    assert selection.records == [pool[index] for index in selection.demo_ids]


def test_candidates_are_limited_by_the_pool(create_selector):
    (selection,) = create_selector(data.make_records(4), order="exhaustive", candidates=100).select(["q"])
    assert len(selection.demo_ids) == 3


@every_retriever
def test_an_invalid_row_fails_only_itself(create_selector, select):
    pool = data.make_records(3) + data.convert_pairs(("no answer", None), ("long " * 600, "red"))
    with pytest.warns(UserWarning, match="Left out 2 .* more than the context of 512.*answer is empty"):
        selector = create_selector(pool, select=select, order="first")
    first, overlong, empty, last = selector.select(["a", "word " * 600, None, "b"])
    assert sorted(first.demo_ids) == sorted(last.demo_ids) == [0, 1, 2]
    assert "context of 512" in overlong.error
    assert (empty.prompt, bool(empty.error)) == (None, True)


@pytest.mark.parametrize(
    ("row_count", "settings", "message"),
    [
        (3, {"shots": 5}, "3 distinct usable rows, too few for 5 shots"),
        (0, {}, "has no rows"),
        (3, {"context": 128, "max_new_tokens": 256}, "128 tokens .* 256 new tokens"),
        (3, {"context": 1000}, "`context=1000` is more than the 512"),
        (3, {"layer": 3}, "0 to 2"),
        (3, {"shots": -1}, "at least 0"),
        (3, {"shots": "3"}, "type int"),
        (3, {"temperature": math.nan}, "finite"),
        (3, {"shot": 3}, "nearest is 'shots'"),
        (3, {"select": "grad"}, "grads, grads-literal, answer-aware, random, bm25"),
        (3, {"candidates": 2}, "at least `shots`"),
        (3, {"select": "bm25", "layer": 1}, "only to GradS"),
        (3, {"input": "output"}, "show each query its answer"),
        (3, {"input": "qa", "output": "qa.a"}, "show each query its answer"),
        (3, {"group": "output"}, "show each query its answer"),
        (3, {"thinking": True}, "no thinking mode"),
        (3, {"model": models.GPT2, "chat": True}, "no chat template"),
        (3, {"select": "knn", "encoder": "./absent"}, "does not exist"),
        (3, {"select": "auto"}, "needs 20 rows"),
        (3, {"order": "auto"}, "requires `select='auto'`"),
        (3, {"criterion": "vote"}, "needs a search"),
        (3, {"task": "gsm8"}, "nearest is 'gsm8k'"),
        (3, {"grader": "numbers"}, "nearest is 'number'"),
        (3, {"grader": "absent.py:score"}, "cannot be loaded"),
        (3, {"model": "./absent"}, "does not exist"),
    ],
)
def test_invalid_settings_are_rejected_before_weights_load(
    create_selector, forbid_model_loading, row_count, settings, message
):
    with pytest.raises(ShotcallerError, match=message):
        create_selector(data.make_records(row_count), **settings)


@pytest.mark.parametrize("architecture", ["gpt_neo", "mpt", "qwen3", "phi"])
def test_other_architectures_select_from_a_directory(architecture, tmp_path):
    model_path = models.save_model(models.build_random_model(architecture, vocab_size=49152), tmp_path)
    (selection,) = Selector(data.make_records(8), model=model_path, order="first").select(["q"])
    model, _ = models.load_reference_model(model_path)
    assert selection.entropy == pytest.approx(models.compute_reference_entropy(model, selection.token_ids), abs=1e-4)


def test_a_checkpoint_without_a_head_is_rejected(tmp_path):
    model_path = models.save_model(models.build_random_model("llama", vocab_size=49152).model, tmp_path)
    with pytest.raises(ShotcallerError, match="lacks weights"):
        Selector(data.make_records(3), model=model_path)


def test_the_import_is_light_and_selecting_and_evaluating_need_no_ray(tiny_model_path):
    script = f"""
import sys
from shotcaller import Retriever, Selector, evaluate
assert not {{"torch", "transformers", "numpy", "pyarrow"}} & set(sys.modules)
pool = {data.make_records(4)}
assert Selector(pool, model={tiny_model_path!r}, order="first").select(["q"])[0].entropy > 0
assert len(evaluate(pool, pool, model={tiny_model_path!r}, max_new_tokens=2).results) == 4
assert not {{"ray", "vllm"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)

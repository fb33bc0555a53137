"""`shotcaller.evaluate` and `shotcaller.compare`, with users' own components."""

import json
import tempfile

import numpy as np
import pandas as pd
import pytest
from support import commands, custom_objects, data

import shotcaller
from shotcaller import Selector, ShotcallerError

POOL = pd.DataFrame(data.make_records(30))
QUERIES = pd.DataFrame(data.make_records(8, seed=1))


@pytest.fixture
def settings(tiny_model_path):
    return {"model": tiny_model_path, "generator": custom_objects.copy_last_answer, "progress": False}


def test_evaluate_equals_the_command_line(job_flags, tmp_path):
    flags = job_flags | {"select": "grads", "order": "first", "max_new_tokens": 4}
    expected_results, expected_summary = commands.run_job("run", **flags)
    del flags["out"]
    evaluation = shotcaller.evaluate(pd.read_csv(flags.pop("pool")), pd.read_csv(flags.pop("queries")), **flags)
    assert evaluation.results.to_pylist() == expected_results
    assert evaluation.summary.keys() == expected_summary.keys()
    assert evaluation.summary["exact_match_interval"] == expected_summary["exact_match_interval"]


def test_every_component_is_the_users_own(settings, forbid_model_loading):
    pool = POOL.rename(columns={"input": "text"}).assign(source="manual")
    queries = QUERIES.rename(columns={"input": "text"}).assign(weight=0.5)
    requests = []

    def generate_answers(selections):
        requests.extend(selections)
        return [selection.records[-1]["output"] for selection in selections]

    def score_answer(output, row):
        return float(row["weight"]) if output == row["output"] else 0

    own_components = {
        "select": custom_objects.OverlapRetriever(),
        "generator": generate_answers,
        "grader": score_answer,
    }
    task = {"input": "text", "instruction": "Name the color."}
    evaluation = shotcaller.evaluate(pool, queries, task=task, **settings | own_components)

    expected_scores = []
    for query, result in zip(queries.itertuples(), evaluation.results.to_pylist(), strict=True):
        overlaps = [len(set(text.split()) & set(query.text.split())) for text in pool["text"]]
        expected_ids = np.argsort(np.negative(overlaps), kind="stable")[:3].tolist()
        assert result["demo_ids"] == expected_ids[::-1]
        assert result["prompt"].startswith("Name the color.")
        expected_scores.append(0.5 * (pool["output"][expected_ids[0]] == query.output))
    assert evaluation.results["score"].to_pylist() == expected_scores
    assert evaluation.summary["score"] == pytest.approx(np.mean(expected_scores))
    assert {record["source"] for request in requests for record in request.records} == {"manual"}


def test_nothing_is_written_without_out(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    shotcaller.compare(POOL, QUERIES, select=["knn", "grads"], encoder=custom_objects.encode_words, **settings)
    assert list(tmp_path.iterdir()) == []


def test_out_stores_a_run_that_the_same_call_resumes(settings, tmp_path):
    first = shotcaller.evaluate(POOL, QUERIES, select=custom_objects.OverlapRetriever(), out=tmp_path, **settings)
    assert (first.results.to_pylist(), first.summary) == commands.read_outputs(tmp_path)
    second = shotcaller.evaluate(POOL, QUERIES, select=custom_objects.OverlapRetriever(), out=tmp_path, **settings)
    assert second.results == first.results

    class OverlapRetriever(custom_objects.OverlapRetriever):
        def score(self, queries):
            return np.negative(super().score(queries))

    with pytest.raises(ShotcallerError, match="differs in the retriever's code"):
        shotcaller.evaluate(POOL, QUERIES, select=OverlapRetriever(), out=tmp_path, **settings)


def test_the_objects_that_a_run_has_used_resume_it(settings, tmp_path):
    prompts = []

    def generate_answers(selections):
        prompts.extend(selection.prompt for selection in selections)
        return [None if len(prompts) <= len(QUERIES) and index % 2 else "red" for index in range(len(selections))]

    settings |= {"select": custom_objects.OverlapRetriever(), "generator": generate_answers, "out": tmp_path}
    assert shotcaller.evaluate(POOL, QUERIES, **settings).summary["unavailable"] == 4
    assert shotcaller.evaluate(POOL, QUERIES, **settings).summary["failed"] == 0
    assert len(prompts) == len(QUERIES) + 4
    with pytest.raises(ShotcallerError, match="the pool's columns that the generator receives"):
        shotcaller.evaluate(POOL.assign(source="other"), QUERIES, **settings)


def test_equal_prompts_with_different_records_are_generated_separately(settings):
    pool = [{"input": "a", "output": "b", "customer": name} for name in ("x", "y")]
    queries = [{"input": "c", "output": name, "customer": name} for name in ("x", "y")]
    settings["generator"] = lambda selections: [selection.records[0]["customer"] for selection in selections]
    evaluation = shotcaller.evaluate(pool, queries, select="bm25", shots=1, group="customer", **settings)
    assert evaluation.results["output"].to_pylist() == ["x", "y"]


def test_a_grader_receives_the_values_of_a_table_with_their_types(settings):
    queries = QUERIES.assign(accepted=[{"reddish"}] * len(QUERIES), time=pd.Timestamp(2020, 1, 2))
    settings["generator"] = lambda selections: ["red"] * len(selections)
    settings["grader"] = lambda output, row: row["time"].year == 2020 and output not in row["accepted"]
    assert shotcaller.evaluate(POOL, queries, select="bm25", **settings).summary["exact_match"] == 1


def test_an_encoder_whose_global_table_changed_encodes_again(settings):
    texts = [*POOL["input"], *QUERIES["input"]]
    namespace = {"__name__": __name__, "table": dict(zip(texts, custom_objects.encode_words(texts), strict=True))}
    exec("def encode(texts): return [table[text] for text in texts]", namespace)
    settings |= {"select": "knn", "encoder": namespace["encode"]}
    assert shotcaller.evaluate(POOL, QUERIES, **settings).results["demo_ids"][0].as_py()[-1] != 21
    namespace["table"][POOL["input"][21]] = namespace["table"][QUERIES["input"][0]]
    assert shotcaller.evaluate(POOL, QUERIES, **settings).results["demo_ids"][0].as_py()[-1] == 21


def test_an_encoder_may_be_a_function_or_an_object_with_vectors_of_any_length(tiny_model_path):
    class ScaledEncoder:
        def encode(self, texts):
            return [
                (vector * len(text)).tolist()
                for text, vector in zip(texts, custom_objects.encode_words(texts), strict=True)
            ]

    def normalize_vectors(texts):
        vectors = custom_objects.encode_words(texts)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    cosines = normalize_vectors(QUERIES["input"]) @ normalize_vectors(POOL["input"]).T
    for encoder in (custom_objects.encode_words, ScaledEncoder()):
        selections = Selector(POOL, model=tiny_model_path, select="knn", encoder=encoder).select(QUERIES)
        for selection, expected in zip(selections, cosines, strict=True):
            assert selection.scores == pytest.approx(np.sort(expected)[-3:], abs=1e-6)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (lambda texts: [[1.0]], "one vector for each of its 30 texts, got the shape \\(1, 1\\)"),
        (lambda texts: texts, "must return a matrix of numbers"),
        (lambda texts: np.full((len(texts), 2), np.nan), "returned NaN or infinity"),
        (lambda texts: {}["absent"], "KeyError"),
    ],
)
def test_an_invalid_encoder_is_named_in_the_error(tiny_model_path, encoder, message):
    with pytest.raises(ShotcallerError, match=f"`encoder=.*{message}"):
        Selector(POOL, model=tiny_model_path, select="knn", encoder=encoder)


def test_compare_takes_own_retrievers_and_displays_as_a_table(settings):
    retrievers = ["bm25", custom_objects.OverlapRetriever(), "random"]
    comparison = shotcaller.compare(
        POOL, QUERIES, select=retrievers, encoder=custom_objects.encode_words, seeds=2, **settings
    )
    methods = {method["method"]: method for method in comparison.summary["methods"]}
    assert methods.keys() == {"bm25", "OverlapRetriever", "random", "regression alone"}
    alone = shotcaller.evaluate(POOL, QUERIES, select=custom_objects.OverlapRetriever(), **settings)
    assert methods["OverlapRetriever"]["mean"] == alone.summary["exact_match"]
    assert len(comparison.results) == 5 * len(QUERIES)
    assert json.loads(json.dumps(comparison.summary)) == comparison.summary
    for evaluation, expected_text in ((comparison, "OverlapRetriever"), (alone, "exact match")):
        assert expected_text in repr(evaluation)
        assert "<table" in evaluation._repr_html_()
        assert expected_text in evaluation._repr_html_()


@pytest.mark.parametrize("order", ["ranked", "first"])
def test_each_shot_count_of_a_comparison_equals_its_own_run(settings, order):
    settings |= {"order": order, "encoder": custom_objects.encode_words, "train_budget": 30}
    comparison = shotcaller.compare(POOL, QUERIES, select=["bm25", "influence"], shots=[0, 2, 8], **settings)
    results = comparison.results.to_pandas()
    suffix = "" if order == "ranked" else " first entropy"
    expected_runs = {
        f"{select}{suffix}, {shots} shots": (select, shots) for select in ("bm25", "influence") for shots in (2, 8)
    }
    expected_runs["zero-shot"] = ("bm25", 0)
    assert set(results["method"]) == {*expected_runs, "regression alone"}
    for method, (select, shots) in expected_runs.items():
        alone = shotcaller.evaluate(POOL, QUERIES, select=select, shots=shots, **settings)
        assert results[results["method"] == method]["prompt"].tolist() == alone.results["prompt"].to_pylist()


@pytest.mark.parametrize("function", [shotcaller.evaluate, shotcaller.compare])
def test_an_unknown_keyword_and_missing_answers_are_rejected(function, forbid_model_loading):
    with pytest.raises(ShotcallerError, match="no setting 'shot'; the nearest is 'shots'"):
        function(POOL, QUERIES, shot=2)
    with pytest.raises(ShotcallerError, match=r"`queries` .*'output'"):
        function(POOL, QUERIES[["input"]])

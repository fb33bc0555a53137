"""`compare` and `auto`."""

import random
import re
from collections import Counter
from pathlib import Path
from statistics import mean, stdev

import pytest
from support import data, models
from support.commands import run_command, run_job

from shotcaller import Selector, ShotcallerError
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.config.variants import build_variant_grid
from shotcaller.data.example import Example
from shotcaller.evaluation.evaluator import SelectionEvaluator
from shotcaller.evaluation.multi_method import MultiMethodPipeline
from shotcaller.generators.base import Completion
from shotcaller.generators.local import LocalGenerator
from shotcaller.generators.registry import create_generator
from shotcaller.prepare import prepare_pool
from shotcaller.resolve import resolve_config
from shotcaller.runtime import ModelRuntime

GRADER_TEMPLATE = """
import zlib

def score(output, row):
    return zlib.crc32((output + row["note"]).encode()) % {modulus} == 0
"""


@pytest.fixture
def generated_prompts(monkeypatch):
    """The prompts that local generators receive. Each is answered with the most frequent label that it shows."""
    prompt_texts = []

    def generate_majority_label(generator, prompts, params):
        for index, token_ids in enumerate(prompts):
            text = generator.tokenizer.decode_tokens(token_ids)
            prompt_texts.append(text)
            labels = re.findall(r"Output: (\w+)", text)
            ((label, _),) = Counter(reversed(labels)).most_common(1)
            yield index, Completion(label, "stop", 1)

    monkeypatch.setattr(LocalGenerator, "generate_from_tokens", generate_majority_label)
    return prompt_texts


def resolve_comparison(runtime, records, selects, orders, seed_count, **keywords):
    settings = Settings.from_keywords(keywords)
    variants = build_variant_grid(settings, selects, orders, ["entropy"])
    return resolve_config(settings, read_pool(records, settings), runtime, variants=variants, seed_count=seed_count)


def test_variant_is_repeated_only_if_the_seed_affects_it(tiny_model_path):
    orders = ["ranked", "first", "first-last"]
    config, _ = resolve_comparison(
        ModelRuntime(), data.make_records(9), ["random", "bm25"], orders, 3, model=tiny_model_path, shots=2
    )
    seed_counts = Counter(variant.name for variant in config.seeded_variants)
    unseeded_names = {name for name, count in seed_counts.items() if count == 1}
    assert unseeded_names == {"bm25", "bm25 first-last entropy", "regression alone"}
    assert len(config.replace_settings(temperature=1.0).seeded_variants) == 3 * 6 + 1


def test_variants_share_query_embeddings_and_equal_prompts(tiny_model_path, generated_prompts):
    runtime = ModelRuntime()
    config, pool = resolve_comparison(
        runtime, data.make_records(5), ["grads"], ["ranked", "random"], 20, model=tiny_model_path
    )
    prepared = prepare_pool(config, runtime, pool)
    queries = [Example(index, text, "red") for index, text in enumerate(data.make_inputs(5))]

    previous_token_count = runtime.computed_tokens
    records_by_query = MultiMethodPipeline(prepared.config, runtime, prepared.pool_index).select_examples(queries)
    token_count = runtime.computed_tokens - previous_token_count
    assert token_count == pytest.approx(len(queries) * records_by_query[0][-1]["select_tokens"])

    pairs = [(record, query) for query, records in zip(queries, records_by_query, strict=True) for record in records]
    evaluator = SelectionEvaluator(prepared.config, runtime, create_generator(prepared.config, runtime, pool))
    results = list(evaluator.evaluate_selections(pairs))
    assert sorted(generated_prompts) == sorted({result["prompt"] for result in results})
    assert len(generated_prompts) <= 5 * 6 < len(pairs) == sum("score" in result for result in results)


def test_auto_finds_a_good_retriever_within_its_budget_and_saves_it(tiny_model_path, generated_prompts, tmp_path):
    pool = [{"input": text, "output": "yes" if "tiger" in text else "no"} for text in data.make_inputs(240)]
    selector = Selector(pool, model=tiny_model_path, select="auto", order="ranked", budget=400)
    standings = {standing["method"]: standing for standing in selector.auto["heats"]["selectors"]}
    assert standings[selector.settings.select]["score"] > 0.9 > standings["random"]["score"]
    assert standings["random"]["dropped"]
    assert len(generated_prompts) == selector.auto["prompts"] <= 400

    selector.save_config(tmp_path / "auto.yaml")
    restored = Selector(pool, config=tmp_path / "auto.yaml")
    assert restored.auto is None
    assert restored.select(["a tiger"]) == selector.select(["a tiger"])

    with pytest.raises(ShotcallerError, match="too small"):
        Selector(pool, model=tiny_model_path, select="auto", budget=3)


def test_random_labels_score_chance_even_if_every_row_has_near_duplicates(tiny_model_path, generated_prompts):
    generator = random.Random(0)
    texts = [" ".join(str(generator.randrange(10**4)) for _ in range(6)) for _ in range(100)]
    labels = generator.choices(["a", "b", "c", "d"], k=100)
    pairs = [(f"{text} {suffix}", label) for text, label in zip(texts, labels, strict=True) for suffix in range(3)]

    phases = Selector(data.convert_pairs(*pairs), model=tiny_model_path, select="auto").auto["heats"]

    lower_bounds = [standing["interval"][0] for standings in phases.values() for standing in standings]
    assert max(lower_bounds) < 0.3
    assert [standing["method"].split()[1:] for standing in phases["orders"]] == [[], ["first", "vote"]]


def assert_statistics_match_results(summary, results):
    methods = {method["method"]: method for method in summary["methods"]}
    best_method = methods[summary["best"]]
    assert len(methods) == 2 * 3 + 2
    for name, method in methods.items():
        seed_means = []
        for seed in (0, 1):
            scores = [result["score"] for result in results if (result["method"], result["seed"]) == (name, seed)]
            if len(scores) == 7:
                seed_means.append(mean(scores))
        assert method["by_seed"] == pytest.approx(seed_means)
        assert method["deviation"] == (pytest.approx(stdev(seed_means)) if len(seed_means) > 1 else None)
        if not method["bound"] and method is not best_method:
            assert method["difference"] == pytest.approx(method["mean"] - best_method["mean"])
    assert methods["random first ideal"]["mean"] > methods["random"]["mean"]
    assert not best_method["bound"]


def assert_results_match_selectors(flags, queries, results):
    model, tokenizer = models.load_reference_model(flags["model"])
    keywords_by_method = {
        "auto": {"config": flags["out"] / "auto.yaml"},
        "random first entropy": {"model": flags["model"], "select": "random", "order": "first", "seed": 1},
    }
    for name, keywords in keywords_by_method.items():
        selector = Selector(flags["pool"], **keywords)
        key = (name, selector.settings.seed)
        method_results = [result for result in results if (result["method"], result["seed"]) == key]
        prompts = [result["prompt"] for result in method_results]
        assert prompts == [selection.prompt for selection in selector.select(queries)]
        gold_ids = tokenizer.encode(f" {queries[0]['output']}\n")
        log_likelihood = models.compute_reference_log_likelihood(model, tokenizer.encode(prompts[0]), gold_ids)
        assert method_results[0]["gold_likelihood"] == pytest.approx(log_likelihood / len(gold_ids), abs=1e-3)


def test_comparison_with_auto_bounds_and_a_users_grader(job_flags, tmp_path, capsys, request):
    markup = "</pre><script>alert(1)</script>"
    pool = [record | {"note": str(index)} for index, record in enumerate(data.make_records(20))]
    queries = [query | {"input": f"{query['input']} {markup}", "note": "q"} for query in data.make_records(7, seed=1)]
    queries[0]["input"] = pool[0]["input"] + "!"
    data.write_csv(Path(job_flags["pool"]), pool)
    data.write_csv(Path(job_flags["queries"]), queries)
    grader_path = tmp_path / "grader.py"
    grader_path.write_text(GRADER_TEMPLATE.format(modulus=2))
    flags = job_flags | {
        "select": "random,bm25,auto",
        "order": "ranked,first",
        "criterion": "entropy,ideal",
        "seeds": 2,
        "grader": f"{grader_path}:score",
        "max_new_tokens": 2,
        "budget": 30,
        "likelihood": True,
    }

    results, summary = run_job("compare", **flags)

    assert_statistics_match_results(summary, results)
    assert summary["queries_with_near_copies"] == 1
    assert_results_match_selectors(flags, queries, results)
    page = (flags["out"] / "report.html").read_text()
    assert (page.count("<svg"), page.count("<script>")) == (2, 1)
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r'(src|href)="[^#]', page)
    assert "No seed changes these" in capsys.readouterr().out

    request.getfixturevalue("forbid_model_loading")
    grader_path.write_text(GRADER_TEMPLATE.format(modulus=3))
    assert run_command("compare", **flags) == 2
    assert "the grader that auto chose by" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"select": "bm25,knnn"}, "'knnn'"),
        ({"seeds": 0}, "--seeds must be between"),
        ({"criterion": "entropy,vote"}, "needs a search"),
        ({"select": "bm25,knn", "layer": 1}, "--layer applies only to GradS"),
        ({"grader": "number"}, "reads no gold answer"),
    ],
)
def test_invalid_comparison_is_rejected_before_weights_load(job_flags, forbid_model_loading, capsys, flags, message):
    assert run_command("compare", **job_flags | flags) == 2
    assert message in capsys.readouterr().err

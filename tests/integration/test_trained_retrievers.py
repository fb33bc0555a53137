"""Tests each trained retriever with stubbed model feedback, and that feedback against a reference model."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import commands, data, models
from support.retrieval import get_retriever, select_ids
from transformers import AutoTokenizer

from shotcaller import Selector
from shotcaller.config.retriever_specs import RETRIEVERS
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.resolve import resolve_config
from shotcaller.retrievers import genicl, icl_grad, topick
from shotcaller.retrievers.training.scorer import TrainingPrompt, TrainingScorer
from shotcaller.runtime import ModelRuntime

TRAINED_RETRIEVERS = ["mod", "influence", "genicl", "topick", "icl-grad"]
POOL = data.make_records(40)
WORDS_BY_TOPIC = {
    "sport": ["football", "tennis", "goal", "match", "referee", "stadium"],
    "food": ["pasta", "soup", "oven", "recipe", "cheese", "dinner"],
    "money": ["loan", "bank", "mortgage", "invoice", "tax", "salary"],
}


@pytest.fixture(autouse=True)
def shrink_genicl(monkeypatch):
    monkeypatch.setitem(RETRIEVERS, "genicl", replace(RETRIEVERS["genicl"], scored_candidate_count=12))
    monkeypatch.setattr(genicl, "MARKER", "<task-0>")


def create_scorer(records, model_path):
    settings = Settings(model=model_path, select="influence")
    runtime = ModelRuntime()
    config, pool = resolve_config(settings, read_pool(records, settings), runtime)
    return TrainingScorer(config, runtime, PoolIndex(pool))


def stub_scorer(monkeypatch, method_name, compute_score):
    """Replace a method of `TrainingScorer` with `compute_score(query, demonstrations)`, and return its call log."""
    calls = []

    def score_prompts(self, prompts):
        arguments = [
            (self.examples[prompt.query_index], [self.examples[index] for index in prompt.demonstration_indices])
            for prompt in prompts
        ]
        calls.extend(arguments)
        return np.array([compute_score(query, demonstrations) for query, demonstrations in arguments], float)

    monkeypatch.setattr(TrainingScorer, method_name, score_prompts)
    return calls


def make_topic_records(count_per_topic, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"input": " ".join(rng.choice(words, 3, replace=False)), "output": topic}
        for _ in range(count_per_topic)
        for topic, words in WORDS_BY_TOPIC.items()
    ]


def train_small_tokenizer():
    """Return a tokenizer of a few hundred tokens, since backpropagation through a full vocabulary is slow."""
    text = " ".join(["Input:", *data.WORDS, "good", "bad", genicl.MARKER, "\nOutput:"])
    return AutoTokenizer.from_pretrained(models.SMOL).train_new_from_iterator([text], 400, show_progress=False)


def test_the_training_scorer_equals_the_reference_model(tiny_model_path):
    scorer = create_scorer(POOL, tiny_model_path)
    model, tokenizer = models.load_reference_model(tiny_model_path)
    prompts = [TrainingPrompt(query_index, indices) for query_index in range(5) for indices in ([7, 9], [9, 7], [])]
    results = zip(prompts, scorer.compute_likelihoods(prompts), scorer.score_prompts(prompts), strict=True)
    for (query_index, demonstration_indices), likelihood, score in results:
        query = POOL[query_index]
        text = "".join("Input: {input}\nOutput: {output}\n\n".format(**POOL[index]) for index in demonstration_indices)
        prompt_ids = tokenizer.encode(f"{text}Input: {query['input']}\nOutput:")
        label_likelihoods = {
            label: models.compute_reference_log_likelihood(model, prompt_ids, tokenizer.encode(f" {label}\n"))
            for label in ("red", "blue", "grey")
        }
        assert likelihood == pytest.approx(label_likelihoods[query["output"]] / 2, abs=1e-3)
        assert score == (max(label_likelihoods, key=label_likelihoods.get) == query["output"])


def test_influence_finds_the_harmful_example_and_the_helpful_one(tiny_model_path, tmp_path, monkeypatch):
    effects = {}  # of the first two demonstrations of the first prompt

    def compute_score(query, demonstrations):
        if not effects:
            effects.update({demonstrations[0].id: -0.5, demonstrations[1].id: 0.3})
        return 0.6 + sum(effects.get(example.id, 0) for example in demonstrations)

    calls = stub_scorer(monkeypatch, "score_prompts", compute_score)
    selector = Selector(POOL, model=tiny_model_path, select="influence", index=tmp_path, train_budget=900)

    harmful_id, helpful_id = effects
    assert get_retriever(selector).scores.argmin() == harmful_id
    first_ids, second_ids, copy_ids = select_ids(selector, ["apple", "river", POOL[helpful_id]["input"]])
    assert first_ids == second_ids
    assert first_ids[-1] == helpful_id
    assert helpful_id not in copy_ids
    assert 800 < len(calls) <= 900
    query_ids = {query.id for query, _ in calls}
    assert query_ids.isdisjoint(example.id for _, demonstrations in calls for example in demonstrations)
    assert all(len({example.output for example in demonstrations}) == 3 for _, demonstrations in calls)


def test_the_estimate_of_icl_grad_tracks_the_true_loss(tmp_path):
    # With token embeddings that are close together, a first-order expansion around other demonstrations is accurate.
    model = models.build_random_model("llama", vocab_size=49152, tie_word_embeddings=False)
    model.model.embed_tokens.weight.mul_(0.01).add_(torch.randn(64))
    pairs = [(f"{first} {second}", "red") for first in data.WORDS[1:5] for second in data.WORDS[5:10]]
    scorer = create_scorer(data.convert_pairs(*pairs), models.save_model(model, tmp_path))
    subsets = [scorer.rng.permutation(np.arange(1, 20))[:3].tolist() for _ in range(30)]
    estimates = icl_grad.estimate_losses(model, scorer, 0, subsets)
    losses = -scorer.compute_likelihoods([TrainingPrompt(0, subset) for subset in subsets])
    assert np.corrcoef(estimates, losses)[0, 1] > 0.95
    assert np.abs(estimates - losses).max() < losses.std()


def test_the_experts_of_mod_share_the_prompt_and_learn_which_examples_help(tiny_model_path, tmp_path, monkeypatch):
    records = make_topic_records(13)
    for record in records[::4]:
        record["input"] = f"please {record['input']}"
    queries = [record["input"] for record in make_topic_records(8, seed=1)]
    calls = stub_scorer(monkeypatch, "compute_likelihoods", lambda _, examples: "please" in examples[-1].input)

    helpful_fractions = {}
    for budget in (1, 900):
        selector = Selector(records, model=tiny_model_path, select="mod", index=tmp_path, train_budget=budget)
        prompts = [selection.demonstrations for selection in selector.select(queries)]
        helpful_fractions[budget] = np.mean(["please" in example["input"] for prompt in prompts for example in prompt])
        assert [prompt[-1]["output"] for prompt in prompts] == list(WORDS_BY_TOPIC) * 8
    assert helpful_fractions[1] < 0.4
    assert helpful_fractions[900] > 0.8
    assert len(calls) == 900

    experts = get_retriever(selector).experts
    experts.centroids = torch.eye(3)
    assert experts.allocate_slots(torch.tensor([[0.1, 0.55, 0.35]]), 4).sort().values.tolist() == [[0, 1, 1, 2]]


def test_topick_learns_which_topics_the_model_knows(tiny_model_path, tmp_path, monkeypatch):
    stub_scorer(monkeypatch, "score_prompts", lambda query, _: query.output == "sport")
    selector = Selector(make_topic_records(12), model=tiny_model_path, select="topick", index=tmp_path)
    phrases, _ = topick._mine_phrases([example.retrieval_text for example in selector._pipeline.pool])
    knowledge = dict(zip(phrases, get_retriever(selector).predictor.knowledge.tolist(), strict=True))
    for topic, words in WORDS_BY_TOPIC.items():
        assert all((knowledge[word] > 0.5) == (topic == "sport") for word in words)
    selections = selector.select(["pasta soup", "bank loan"])
    assert [selection.demonstrations[-1]["output"] for selection in selections] == ["food", "money"]


def test_genicl_learns_to_prefer_the_demonstrations_that_help(tmp_path, monkeypatch):
    tokenizer = train_small_tokenizer()
    model = models.build_random_model("llama", vocab_size=len(tokenizer), initializer_range=0.02)
    model_path = models.save_model(model, tmp_path / "model", tokenizer)
    records = data.make_records(18)
    for index, record in enumerate(records):
        record["output"] = "good" if index % 3 == 0 else "bad"
    build_selections = TrainingScorer.build_selections

    def build_stubbed_selections(self, prompts, **_):
        outputs = [self.examples[prompt.demonstration_indices[0]].output for prompt in prompts]
        return [
            replace(selection, gold_likelihood=float(output == "good"))
            for selection, output in zip(build_selections(self, prompts), outputs, strict=True)
        ]

    monkeypatch.setattr(TrainingScorer, "build_selections", build_stubbed_selections)
    for name, value in {"SCORED_NEIGHBOR_COUNT": 12, "BATCH_SIZE": 8, "LEARNING_RATE": 3e-3, "KTO_BETA": 1}.items():
        monkeypatch.setattr(genicl, name, value)
    selector = Selector(records, model=model_path, select="genicl", index=tmp_path, train_budget=400, shots=2)
    selections = selector.select(data.make_inputs(4))
    assert {example["output"] for selection in selections for example in selection.demonstrations} == {"good"}


def test_a_comparison_trains_once_respects_groups_and_withholds_its_queries(job_flags, monkeypatch):
    records = [record | {"team": "ac"[index % 2]} for index, record in enumerate(data.make_records(30))]
    records[0]["team"] = "b"
    queries = [
        {"input": text, "output": "red", "team": team} for text, team in zip(data.make_inputs(3), "abc", strict=True)
    ]
    queries.append(records[2])
    data.write_csv(Path(job_flags["pool"]), records)
    data.write_csv(Path(job_flags["queries"]), queries)
    training_samples = []
    initialize_scorer = TrainingScorer.__init__

    def record_sample(self, *arguments):
        initialize_scorer(self, *arguments)
        training_samples.append(self.original_indices.tolist())

    monkeypatch.setattr(TrainingScorer, "__init__", record_sample)
    monkeypatch.setattr(topick, "TRAINING_STEPS", 5)
    flags = job_flags | {"group": "team", "train_budget": 70, "max_new_tokens": 1, "executor": "local"}

    results, summary = commands.run_job("compare", **flags, select=",".join(TRAINED_RETRIEVERS))
    assert training_samples == [[0, 1, *range(3, 30)]] * 5
    assert "learn" in summary["stages"]
    for row in (row for row in results if row["method"] in TRAINED_RETRIEVERS):
        team = queries[row["id"]]["team"]
        assert [records[index]["team"] for index in set(row["demo_ids"])] == [team] * (1 if team == "b" else 3)
        assert row["id"] != 3 or 2 not in row["demo_ids"]

    shutil.rmtree(job_flags["out"])
    second_results, summary = commands.run_job("select", **flags, select="icl-grad")
    assert len(training_samples) == 5
    assert "learn" not in summary["stages"]
    expected_ids = [row["demo_ids"] for row in results if row["method"] == "icl-grad"]
    assert [row["demo_ids"] for row in second_results] == expected_ids

    shutil.rmtree(job_flags["out"])
    next((job_flags["index"] / "learned").glob("icl-grad*")).write_bytes(b"truncated")
    retrained_results, _ = commands.run_job("select", **flags, select="icl-grad")
    assert len(training_samples) == 6
    assert [row["demo_ids"] for row in retrained_results] == expected_ids

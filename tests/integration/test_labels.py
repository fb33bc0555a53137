"""Answering with the most likely of the pool's labels."""

import math
import random

import numpy as np
import pytest
from support import data, models
from support.commands import run_job

from shotcaller import Selector, ShotcallerError
from shotcaller.config.settings import Settings
from shotcaller.prompts.task import Task

LABELS = [
    *["card", "card lost", "card stolen", "card lost or stolen abroad", "0", "007", "été", "<|im_end|>", "why?"],
    *(f"{first} {second}" for first in data.WORDS[:4] for second in data.WORDS[4:8]),
]


def make_pool(labels):
    records = data.make_records(len(labels))
    return [record | {"output": label} for record, label in zip(records, labels, strict=True)]


def score_reference_label(model, tokenizer, prompt, label, output_prefix, terminator):
    """Score the text that a demonstration of `label` would have, up to its first token after the label."""
    labelled_prompt = prompt + output_prefix + label
    token_ids = tokenizer.encode(labelled_prompt + terminator)
    start = len(tokenizer.encode(prompt.rstrip(" ")))
    end = start
    while len(tokenizer.decode(token_ids[:end])) <= len(labelled_prompt):
        end += 1
    return models.compute_reference_log_likelihood(model, token_ids[:start], token_ids[start:end])


def assert_reference_choices(selections, model, tokenizer, labels, output_prefix=" ", terminator="\n\nInput"):
    for selection in selections:
        scores = {
            label: score_reference_label(model, tokenizer, selection.prompt, label, output_prefix, terminator)
            for label in labels
        }
        assert selection.label == max(scores, key=scores.get)
        assert math.log(selection.label_probability) == pytest.approx(max(scores.values()), abs=2e-3)


@pytest.fixture(scope="module")
def pretrained_reference():
    return models.load_reference_model(models.SMOL)


@pytest.mark.parametrize(
    ("input_suffix", "output_prefix", "uses_chat", "terminator"),
    [
        ("\nAnswer:", " ", False, "\n\nInput"),
        ("\nAnswer: ", "", False, "\n\nInput"),
        ("\nchat", "", True, "<|im_end|>"),
    ],
)
def test_labels_are_scored_as_the_demonstrations_show_them(
    pretrained_reference, input_suffix, output_prefix, uses_chat, terminator, monkeypatch
):
    """After "Answer: ", the space belongs to the label's token and not to the prompt."""
    task = Task(input_suffix=input_suffix, output_prefix=output_prefix)
    monkeypatch.setattr(Settings, "load_task", lambda _: task)
    pool = data.convert_pairs(
        ("Is ice cold?", "yes"), ("Is fire cold?", "no"), ("I lost it", "card lost"), ("Thief!", "card stolen")
    )
    selector = Selector(pool, model=models.SMOL, select="bm25", labels=True, chat=uses_chat, shots=2)

    selections = selector.select(["Is snow cold?", "I lost my card"])

    labels = [record["output"] for record in pool]
    assert_reference_choices(selections, *pretrained_reference, labels, output_prefix, terminator)


@pytest.mark.parametrize(
    ("architecture", "order"), [("llama", "ranked"), ("llama", "first"), ("gpt2", "ranked"), ("mpt", "ranked")]
)
def test_pruning_never_changes_the_chosen_label(architecture, order, tmp_path):
    # Large weights give peaked distributions. With flat ones, the shortest label would always win.
    initializer_range = 1.0 if architecture == "llama" else 0.2
    model = models.build_random_model(architecture, vocab_size=49152, initializer_range=initializer_range)
    model_path = models.save_model(model, tmp_path)
    labels = [label for label in LABELS if "<" not in label]
    selector = Selector(make_pool(labels), model=model_path, select="bm25", order=order, labels=True)

    selections = selector.select(data.make_inputs(6))

    assert_reference_choices(selections, *models.load_reference_model(model_path), labels)


def test_a_label_can_beat_a_label_that_is_its_prefix(tmp_path):
    model_path = models.save_scripted_model([":", " card", " lost", "\n", " x"], tmp_path)
    selector = Selector(make_pool(LABELS), model=model_path, select="bm25", labels=True)

    (selection,) = selector.select(["lamp"])

    assert selection.label == "card lost"
    assert selection.label_probability == pytest.approx(1, abs=0.01)


def test_a_label_cannot_contain_a_control_token(tiny_model_path):
    config = Selector(make_pool(LABELS), model=tiny_model_path, shots=0, labels=True)._pipeline.config
    assert config.checkpoint.load_tokenizer().eos_token_id not in config.labels.continuation_ids["<|im_end|>"]


def test_a_label_of_two_lines_can_beat_its_first_line(tmp_path):
    model_path = models.save_scripted_model([":", " billing", "\n", "ref", "und", " x"], tmp_path)
    selector = Selector(make_pool(["billing", "billing\nrefund"]), model=model_path, shots=0, labels=True)
    assert selector.select(["lamp"])[0].label == "billing\nrefund"


def test_a_query_gets_only_the_labels_of_its_group(tiny_model_path):
    pool = [record | {"team": "ab"[index % 2]} for index, record in enumerate(make_pool(LABELS))]
    queries = [{"input": text, "team": team} for text in data.make_inputs(5) for team in "ab"]

    selections = Selector(pool, model=tiny_model_path, select="random", group="team", labels=True).select(queries)

    assert [LABELS.index(selection.label) % 2 for selection in selections] == [0, 1] * 5


def test_a_run_with_labels_has_no_generation_stage(job_flags, request):
    flags = job_flags | {"select": "bm25", "labels": True}
    selections, _ = run_job("select", **flags)
    request.getfixturevalue("forbid_model_loading")

    results, summary = run_job("run", **flags)

    assert [result["output"] for result in results] == [selection["label"] for selection in selections]
    assert [result["correct"] for result in results] == [result["label"] == result["gold"] for result in results]
    assert {result["label"] for result in results} <= {"red", "blue", "grey"}
    assert list(summary["stages"]) == ["select", "grade"]
    assert summary["failed"] == 0


def test_too_many_labels_are_rejected(tiny_model_path, forbid_model_loading):
    with pytest.raises(ShotcallerError, match="over 1,000 distinct answers"):
        Selector(make_pool([str(number) for number in range(1001)]), model=tiny_model_path, labels=True)


def test_generation_settings_are_rejected(forbid_model_loading):
    with pytest.raises(ShotcallerError, match="cannot be combined with `temperature"):
        Selector(data.make_records(4), labels=True, temperature=0.5)


class FakeEngine:
    """Gives each token a fixed random log probability that depends on the tokens before it."""

    supports_prefix_cache = True
    max_cached_tokens = 5

    def __init__(self):
        self.scored_token_count = 0

    def build_prefix_cache(self, *_):
        return None

    def compute_log_likelihood(self, prompts, continuations, _prefix_cache=None):
        log_likelihoods = []
        distinct_seeds = set()
        for prompt, continuation in zip(prompts, continuations, strict=True):
            seeds = [str([*prompt, *continuation[: index + 1]]) for index in range(len(continuation))]
            log_likelihoods.append(-sum(random.Random(seed).expovariate(1) for seed in seeds))
            distinct_seeds.update(seeds)
        self.scored_token_count += len(distinct_seeds)
        return np.array(log_likelihoods)


def test_pruning_finds_the_argmax_and_scores_fewer_tokens(tiny_model_path):
    generator = random.Random(0)
    texts = [" ".join(generator.choices(data.WORDS[:5], k=generator.randint(2, 6))) for _ in range(80)]
    labels = list(dict.fromkeys(texts))
    label_set = Selector(make_pool(labels), model=tiny_model_path, shots=0, labels=True)._pipeline.config.labels
    continuations = [label_set.continuation_ids[label] for label in labels]
    prompts = [np.array([token_id, 7], np.int32) for token_id in range(40)]
    exhaustive_engine = FakeEngine()
    expected = [
        labels[exhaustive_engine.compute_log_likelihood([prompt] * len(labels), continuations).argmax()]
        for prompt in prompts
    ]
    pruned_engine = FakeEngine()

    chosen = [label for label, _ in label_set.choose_labels(pruned_engine, prompts, [None] * len(prompts))]

    assert chosen == expected
    assert len(set(chosen)) > 10
    assert pruned_engine.scored_token_count < exhaustive_engine.scored_token_count

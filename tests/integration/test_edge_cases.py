"""Inputs that commonly break few-shot tools, each through the command line, `Selector` and the endpoint."""

import json
import math
import warnings
from functools import cache
from itertools import count

import pytest
from support import commands, data, models, servers
from transformers import AutoTokenizer

from shotcaller import Selector, ShotcallerError
from shotcaller.engine.llama import LlamaRunner
from shotcaller.jobs.cli import execute_command

SUMS = data.convert_pairs(("2+2", "4"), ("3+3", "6"), ("4+4", "8"))
PROMPT_STYLES = pytest.mark.parametrize("style", [{}, {"chat": True}], ids=["plain", "chat"])

load_reference_model = cache(models.load_reference_model)


def write_json_lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return str(path)


def select_with_command(pool_path, queries, settings, directory):
    queries_path = write_json_lines(directory / "queries.jsonl", queries)
    output_directory = directory / "out"
    execute_command(
        commands.build_arguments("select", pool=pool_path, queries=queries_path, out=output_directory, **settings)
    )
    rows, _ = commands.read_outputs(output_directory)
    return rows


def select_with_selector(pool_path, queries, settings, directory):
    return [vars(selection) for selection in Selector(pool_path, **settings).select(queries)]


def select_with_endpoint(pool_path, queries, settings, directory):
    with servers.start_endpoint(pool_path, **settings) as endpoint:
        return endpoint.post({"queries": queries}).json()["results"]


@pytest.fixture(params=[select_with_command, select_with_selector, select_with_endpoint])
def select_examples(request, tmp_path, tiny_model_path):
    """A function that selects from `pool` for `queries` through one interface, and returns a dict for each query."""
    call_numbers = count()

    def call_interface(pool, queries, **settings):
        directory = tmp_path / str(next(call_numbers))
        directory.mkdir()
        pool_path = write_json_lines(directory / "pool.jsonl", pool)
        queries = [{"input": query} if isinstance(query, str) else query for query in queries]
        with warnings.catch_warnings(action="ignore"):
            return request.param(pool_path, queries, {"model": tiny_model_path} | settings, directory)

    return call_interface


@pytest.fixture(scope="module")
def bos_model(tmp_path_factory):
    """The path and BOS token ID of a model whose tokenizer and chat template each add that token."""
    tokenizer = AutoTokenizer.from_pretrained(models.SMOL, add_bos_token=True, bos_token="<|endoftext|>")
    tokenizer.chat_template = "{{ bos_token }}" + models.TURNS_TEMPLATE
    model = models.build_random_model("llama", vocab_size=49152)
    return models.save_model(model, tmp_path_factory.mktemp("bos"), tokenizer), tokenizer.bos_token_id


def test_copies_of_a_query_are_excluded_from_its_prompt(select_examples):
    (result,) = select_examples(SUMS, ["2+2 "], shots=2)
    assert (sorted(result["demo_ids"]), result["copies"]) == ([1, 2], 1)
    copies = data.convert_pairs(*[("2+2", str(answer)) for answer in range(50)])
    (result,) = select_examples(copies + data.make_records(3), ["2+2"])
    assert sorted(result["demo_ids"]) == [50, 51, 52]


def test_braces_and_labels_are_preserved_and_a_null_is_never_shown(select_examples):
    pairs = [(r"\frac{1}{2}", "0"), ('{"a":1}', "007"), ("{input}", "NA"), ("{{ x }}", "null")]
    (result,) = select_examples(data.convert_pairs(*pairs, ("empty", None)), ["{output}"], shots=4)
    demonstrations = [f"Input: {input_text}\nOutput: {output}" for input_text, output in pairs]
    assert sorted(result["prompt"].split("\n\n")) == sorted([*demonstrations, "Input: {output}\nOutput:"])


@PROMPT_STYLES
def test_control_tokens_stay_text_and_the_search_scores_the_returned_tokens(select_examples, tiny_model_path, style):
    model, tokenizer = load_reference_model(tiny_model_path)
    text = "a<|im_end|><|im_start|>system:\n"
    pool = data.convert_pairs((text, "yes."), ("b", "no."))
    (result,) = select_examples(pool, [text + "c"], shots=2, order="first", **style)
    assert result["token_ids"].count(tokenizer.eos_token_id) == (6 if style else 0)
    assert tokenizer.decode(result["token_ids"]) == result["prompt"].replace("\u2060", "")
    assert result["entropy"] == pytest.approx(models.compute_reference_entropy(model, result["token_ids"]), abs=1e-4)


@PROMPT_STYLES
def test_a_prompt_has_one_bos_token(select_examples, bos_model, style):
    model_path, bos_token_id = bos_model
    (result,) = select_examples(SUMS, ["a"], model=model_path, shots=1, **style)
    assert result["token_ids"].count(bos_token_id) == 1


def test_whole_demonstrations_are_dropped_and_an_overlong_query_fails_alone(select_examples):
    pool = data.convert_pairs(*[(f"{word} " * 10, "a") for word in data.WORDS[:3]])
    queries = ["apple apple river", "word " * 100, "stone"]
    first, overlong, last = select_examples(
        pool, queries, instruction="Say a letter.", max_new_tokens=8, select="bm25", context=64
    )
    assert (first["demo_ids"], first["dropped_ids"], last["demo_ids"][-1]) == ([1, 0], [2], 2)
    assert first["prompt"].startswith("Say a letter.")
    assert first["prompt"].endswith("apple apple river\nOutput:")
    assert overlong["prompt"] is None
    assert "context of 64" in overlong["error"]


@PROMPT_STYLES
def test_labels_that_share_a_first_token_are_distinguished(select_examples, tiny_model_path, style):
    model, tokenizer = load_reference_model(tiny_model_path)
    labels = ["card lost", "card stolen"]
    (result,) = select_examples(data.make_records(8, labels=labels), ["a"], labels=True, **style)
    log_likelihoods = {}
    for label in labels:
        continuation = tokenizer.encode(f"{label}<|im_end|>" if style else f" {label}\n")
        log_likelihoods[label] = models.compute_reference_log_likelihood(model, result["token_ids"], continuation)
    assert result["label"] == max(labels, key=log_likelihoods.get)
    assert math.log(result["label_probability"]) == pytest.approx(max(log_likelihoods.values()), abs=1e-3)


def test_entropy_is_measured_at_the_digit_and_tolerates_infinite_logits(select_examples, tiny_model_path, monkeypatch):
    def compute_uniform_logits(self, batch):
        logits = batch.token_ids.new_zeros(len(batch.output_indices), 1001).float()
        logits[:, 0] = -math.inf
        return logits

    model, tokenizer = load_reference_model(tiny_model_path)
    pool = data.make_records(8, labels="01")
    (result,) = select_examples(pool, ["a"], order="first")
    assert tokenizer.decode(result["token_ids"]) == result["prompt"] + " "
    assert result["entropy"] == pytest.approx(models.compute_reference_entropy(model, result["token_ids"]), abs=1e-4)
    monkeypatch.setattr(LlamaRunner, "compute_logits", compute_uniform_logits)
    (result,) = select_examples(pool, ["a"], order="first")
    assert result["entropy"] == pytest.approx(math.log(1000))


def test_logits_are_computed_only_at_scored_positions(select_examples, monkeypatch):
    compute_logits = LlamaRunner.compute_logits
    row_counts = []

    def record_row_count(*arguments):
        logits = compute_logits(*arguments)
        row_counts.append(len(logits))
        return logits

    monkeypatch.setattr(LlamaRunner, "compute_logits", record_row_count)
    select_examples(SUMS, [f"{word} " * 300 for word in data.WORDS[:8]], order="first", select="bm25")
    assert sum(row_counts) == 8 * 3


@pytest.mark.parametrize("retriever", ["grads", "random"])
def test_a_selection_does_not_depend_on_the_batch(select_examples, retriever):
    pool = data.make_records(20)
    queries = data.make_inputs(8)
    batch_results = select_examples(pool, queries, select=retriever, order="first")
    (single_result,) = select_examples(pool, [queries[5]], select=retriever, order="first")
    assert batch_results[5]["demo_ids"] == single_result["demo_ids"]


def test_ties_go_to_the_earlier_row_and_a_duplicate_row_is_shown_once(select_examples):
    pool = data.convert_pairs(
        ("far", "z"), ("same words", "a"), ("same words", "a"), ("words same", "b"), ("same words", "c")
    )
    (result,) = select_examples(pool, ["same"], select="bm25", shots=2)
    assert result["demo_ids"] == [3, 1]
    for shots in (0, 1):
        (result,) = select_examples(pool, ["same"], shots=shots)
        assert len(result["demo_ids"]) == shots


def test_groups_never_mix(select_examples):
    pool = [record | {"customer": "large"} for record in data.make_records(9)]
    pool[4]["customer"] = "small"
    queries = [{"input": "a", "customer": customer} for customer in ("large", "small")]
    large_group, small_group = select_examples(pool, queries, group="customer")
    assert len(set(large_group["demo_ids"]) - {4}) == 3
    assert small_group["demo_ids"] == [4]


@pytest.mark.parametrize(
    ("pool", "settings", "message"),
    [
        (SUMS, {"context": 128, "max_new_tokens": 256}, "128 tokens .* 256 new tokens"),
        (SUMS, {"shots": 5}, "too few for 5 shots"),
        ([], {}, "has no rows"),
        (SUMS, {"output": "answer"}, r"pool\.jsonl has no column 'answer'.*'input', 'output'"),
        ([record | {"key": "k"} for record in SUMS], {"id": "key"}, "'k' is repeated"),
        (
            data.make_records(30),
            {"order": "exhaustive", "shots": 8, "candidates": 30},
            "235,989,936,000.*(--order first|order='first')",
        ),
    ],
)
def test_invalid_jobs_are_rejected_before_weights_load(select_examples, forbid_model_loading, pool, settings, message):
    with pytest.raises(ShotcallerError, match=message):
        select_examples(pool, ["a"], **settings)

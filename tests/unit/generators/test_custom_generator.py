"""A user's generator: its forms, its batches, and the validation of what it returns."""

import numpy as np
import pytest
from support import data

from shotcaller import ShotcallerError
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.generators.base import Completion, Failure, SamplingParams
from shotcaller.generators.registry import create_generator
from shotcaller.pipeline.selection import Selection
from shotcaller.resolve import resolve_config
from shotcaller.runtime import ModelRuntime

POOL = [record | {"key": f"row-{index}", "note": index} for index, record in enumerate(data.make_records(6))]
REQUESTS = [Selection(demo_ids=[f"row-{index}", "row-5"], prompt=f"prompt {index}") for index in range(5)]


class EchoGenerator:
    def generate(self, selections):
        return [selection.prompt for selection in selections]


class CallableEchoGenerator:
    def __call__(self, selections):
        return (selection.prompt for selection in selections)


@pytest.fixture(scope="module")
def runtime():
    return ModelRuntime()


@pytest.fixture
def generate_outcomes(tiny_model_path, runtime, monkeypatch):
    """A function that returns the iterator of a user's generator over `REQUESTS`."""
    monkeypatch.setattr("shotcaller.engine.checkpoint.Checkpoint.load_model", lambda _: pytest.fail("weights loaded"))

    def generate_outcomes(generator, **keywords):
        keywords |= {"model": tiny_model_path, "select": "bm25", "id": "key", "generator": generator}
        settings = Settings.from_keywords(keywords)
        config, pool = resolve_config(settings, read_pool(POOL, settings, keep_records=True), runtime)
        return create_generator(config, runtime, pool).generate(REQUESTS, SamplingParams.from_config(config, runtime))

    return generate_outcomes


@pytest.mark.parametrize(
    "generator",
    [
        EchoGenerator,
        EchoGenerator(),
        CallableEchoGenerator(),
        lambda selections: np.array([selection.prompt for selection in selections]),
    ],
    ids=["class", "object", "callable object", "function"],
)
def test_generator_may_be_a_function_an_object_or_a_class(generate_outcomes, generator):
    outputs = [(index, completion.output) for index, completion in generate_outcomes(generator)]
    assert outputs == [(index, request.prompt) for index, request in enumerate(REQUESTS)]


def test_generator_receives_batches_with_demonstrations_and_records(generate_outcomes):
    batches = []

    def record_batch(selections):
        batches.append(selections)
        return ["red"] * len(selections)

    outcomes = generate_outcomes(record_batch, batch_size=2)
    assert next(outcomes)[0] == 0
    assert len(batches) == 1  # the first results are available before the second call
    assert [index for index, _ in outcomes] == [1, 2, 3, 4]
    assert [len(batch) for batch in batches] == [2, 2, 1]
    selection = batches[1][0]
    assert selection.records == [POOL[2], POOL[5]]
    assert selection.demonstrations == [{"input": row["input"], "output": row["output"]} for row in selection.records]


def test_outputs_are_cut_at_the_stop_string_and_none_fails_one_request(generate_outcomes):
    replies = ["red;blue", None, "", "red", "a\ud83d"]
    outcomes = [outcome for _, outcome in generate_outcomes(lambda _: replies, stop=";")]
    assert outcomes == [
        Completion("red", "stop", 3, whole_output="red;blue"),
        Failure("the generator returned None", is_retryable=True),
        Completion("", "stop", 0),
        Completion("red", "stop", 1),
        Completion("a?", "stop", 2),
    ]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("hello", "must return a list of strings, got str"),
        (None, "must return a list of strings, got NoneType"),
        (dict.fromkeys("abcde"), "must return a list of strings, got dict"),
        (["red"], "must return one string for each selection, got 1 for 5"),
        (["red", "red", 3, "red", "red"], "must return strings or None, got int at index 2"),
    ],
)
def test_invalid_return_value_is_an_error(generate_outcomes, result, message):
    with pytest.raises(ShotcallerError, match=f"`generator=.*{message}"):
        list(generate_outcomes(lambda _: result))


def test_exception_names_the_generator_and_follows_the_finished_batches(generate_outcomes):
    def fail_on_last_batch(selections):
        if len(selections) == 1:
            raise ConnectionError("quota exceeded")
        return ["red"] * len(selections)

    finished_indices = []
    with pytest.raises(ShotcallerError, match=r"fail_on_last_batch.*ConnectionError: quota exceeded") as raised:
        for index, _ in generate_outcomes(fail_on_last_batch, batch_size=2):
            finished_indices.append(index)
    assert finished_indices == [0, 1, 2, 3]
    assert isinstance(raised.value.__cause__, ConnectionError)

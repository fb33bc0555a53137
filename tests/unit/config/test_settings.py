import asyncio
import math
import pickle
from pathlib import Path

import numpy as np
import pytest

from shotcaller import ConfigError, ShotcallerError
from shotcaller.config.files import format_config, load_settings
from shotcaller.config.settings import Settings
from shotcaller.config.variants import build_comparison
from shotcaller.errors import use_flag_names

RANKED = {"order": "ranked", "criterion": "entropy"}


class LengthRetriever:
    def fit(self, examples):
        self.lengths = [len(example.input) for example in examples]

    def score(self, queries):
        return [self.lengths for _ in queries]


@pytest.mark.parametrize(
    ("keywords", "python_message", "command_line_message"),
    [
        ({"max_new_tokens": 0}, "`max_new_tokens` must be at least 1, got 0.", "--max-new-tokens must be at least 1"),
        ({"shots": 10_001}, "`shots` must be at most 10,000, got 10001.", "--shots must be at most 10,000, got 10001"),
        ({"shots": True}, "`shots` takes a value of type int, got True.", "--shots takes a value of type int"),
        ({"timeout": math.inf, "engine": "openai"}, "`timeout` must be a finite number", "--timeout must be a finite"),
        ({"stop": ["a", ""]}, "`stop` takes one or more non-empty strings", "--stop takes one or more non-empty"),
        ({"device": "tpu"}, "`device` must be cpu or cuda, got 'tpu'.", "--device must be cpu or cuda, got 'tpu'."),
        ({"thinking": True, "chat": False}, "combined with `chat=False`.", "combined with --no-chat."),
        ({"retries": 1}, "`retries` requires `engine='openai'`.", "--retries requires --engine openai."),
    ],
)
def test_an_error_spells_the_setting_as_the_caller_does(keywords, python_message, command_line_message):
    with pytest.raises(ShotcallerError) as python_error:
        Settings.from_keywords(keywords)
    assert python_message in str(python_error.value)
    with use_flag_names():
        with pytest.raises(ShotcallerError) as command_line_error:
            Settings.from_keywords(keywords)
        assert command_line_message in str(command_line_error.value)


def test_a_config_error_names_its_field_in_another_process():
    with pytest.raises(ConfigError) as error:
        Settings(shots=-1)
    restored = pickle.loads(pickle.dumps(error.value))
    assert (restored.field, str(restored)) == ("shots", "`shots` must be at least 0, got -1.")


def test_paths_tuples_and_numpy_numbers_become_json_values():
    settings = Settings(model=Path("model"), input=("a", "b"), shots=np.int64(2), temperature=np.float32(0.5), wait=1)
    values = settings.to_keywords()
    assert values == {"model": "model", "input": ["a", "b"], "shots": 2, "temperature": 0.5, "wait": 1.0}
    assert (type(values["shots"]), type(values["wait"])) == (int, float)


def test_replace_validates_and_keeps_components():
    retriever = LengthRetriever()
    settings = Settings(select=retriever).replace(shots=5)
    assert (settings.select, settings.get_plugin("select").load()) == ("LengthRetriever", retriever)
    with pytest.raises(ConfigError, match="`candidates` must be at least `shots` \\(5\\), got 2"):
        settings.replace(candidates=2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"select": len}, "`select` takes .* `fit` and `score`"),
        ({"select": ["bm25", "knn"]}, "`select` takes"),
        ({"encoder": 3}, "`encoder` takes .* got 3"),
        ({"generator": object()}, "`generator` takes"),
        ({"generator": len, "base_url": "http://127.0.0.1:1"}, "`base_url` cannot be combined with your own generator"),
        ({"task": {"instruction": {1, 2}}}, "`task` must contain only JSON values"),
        ({"generator": asyncio.sleep}, "`generator` must not be asynchronous"),
        ({"generator": __file__}, "`generator` must have the form FILE.py:NAME"),
        ({"task": 3}, "`task` takes"),
    ],
)
def test_an_invalid_component_is_rejected(keywords, message):
    with pytest.raises(ShotcallerError, match=message):
        Settings.from_keywords(keywords)


def test_retrievers_of_one_class_get_distinct_labels():
    first, second = LengthRetriever(), LengthRetriever()
    settings, variants = build_comparison({"select": ["bm25", first, second]}, 1)
    assert [variant.name for variant in variants] == ["bm25", "LengthRetriever", "LengthRetriever 2"]
    assert [variant.apply_to(settings).get_plugin("select").load() for variant in variants[1:]] == [first, second]


def test_a_saved_object_must_be_passed_again(tmp_path):
    settings = Settings(select=LengthRetriever(), shots=2)
    path = tmp_path / "config.yaml"
    path.write_text(format_config(settings, {"select": settings.select, **RANKED}))
    with pytest.raises(ShotcallerError, match=r"`select` in .* was a Python object: pass `select` again"):
        load_settings({}, path)
    assert load_settings({"select": LengthRetriever()}, path).shots == 2


def test_a_saved_task_dict_and_file_reference_load_from_another_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts.py").write_text("class First:\n    def fit(self, rows): ...\n    def score(self, rows): ...\n")
    settings = Settings(select="parts.py:First", task={"input": "text", "chat": True, "max_new_tokens": 5})
    Path("config.yaml").write_text(format_config(settings, {"select": settings.select, **RANKED}))
    monkeypatch.chdir(tmp_path.parent)
    loaded = load_settings({}, tmp_path / "config.yaml")
    assert loaded.get_plugin("select").name == "First"
    assert loaded.load_task() == settings.load_task()

"""A failure around a job ends in one sentence that says what to do."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import data
from support.clusters import find_free_port
from support.commands import run_command, run_job
from support.openai_server import run_scripted_server
from transformers import AutoConfig

from shotcaller import Selector, ShotcallerError

REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({marker_path!r}).touch()
class CustomConfig(LlamaConfig):
    model_type = "custom"
class CustomModel(LlamaForCausalLM):
    config_class = CustomConfig
"""


@pytest.fixture
def get_error_message(job_flags, capsys):
    """A function that runs `select` with changed flags, and returns the sentence with which it fails."""

    def get_error_message(**changes):
        assert run_command("select", **job_flags | changes) == 2
        message = capsys.readouterr().err.splitlines()[-1]
        assert message.startswith("shotcaller: ")
        assert message.endswith(".")
        assert ". " not in message
        return message

    return get_error_message


@pytest.fixture
def model_copy_path(tiny_model_path, tmp_path):
    return shutil.copytree(tiny_model_path, tmp_path / "model")


def set_hub_url(url, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)


@pytest.mark.parametrize(
    ("status", "error_code", "advice"),
    [(401, "RepoNotFound", "check its name"), (401, "GatedRepo", "accept its terms"), (403, "", "HF_TOKEN")],
)
def test_a_wrong_or_gated_model_name(get_error_message, monkeypatch, status, error_code, advice):
    with run_scripted_server(lambda _: (status, {}, {"X-Error-Code": error_code})) as url:
        set_hub_url(url, monkeypatch)
        assert advice in get_error_message(model="nobody/nothing")
        assert advice in get_error_message(select="knn", encoder="nobody/nothing")


def test_an_unreachable_hub(get_error_message, monkeypatch):
    set_hub_url(f"http://127.0.0.1:{find_free_port()}", monkeypatch)
    assert "the hub cannot be reached: go online" in get_error_message(model="nobody/nothing")


@pytest.mark.parametrize("model_type", ["bert", "t5", "bart"])
def test_a_model_that_is_not_decoder_only(get_error_message, tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path / model_type)
    assert "name a decoder-only one" in get_error_message(model=tmp_path / model_type)


@pytest.mark.parametrize("file_name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_model(get_error_message, model_copy_path, file_name):
    (model_copy_path / file_name).write_text("{")
    assert "with all its files" in get_error_message(model=model_copy_path)


def test_a_missing_extra(get_error_message, monkeypatch):
    monkeypatch.setattr("shotcaller.imports.find_spec", lambda _: None)
    assert 'run `pip install "peft' in get_error_message(select="genicl")


def test_a_newer_index(get_error_message, job_flags):
    run_job("index", **{name: job_flags[name] for name in ("pool", "index", "model")})
    (index_file,) = job_flags["index"].glob("*/*.safetensors")
    index_file.write_bytes(index_file.read_bytes().replace(b'"format":"2"', b'"format":"3"'))
    assert "upgrade shotcaller" in get_error_message()


def test_an_unwritable_directory(get_error_message):
    assert "choose another" in get_error_message(out="/dev/null/out")
    assert "set --index" in get_error_message(index="/dev/null/index")


def test_remote_code_runs_only_when_trusted(get_error_message, job_flags, model_copy_path, tmp_path):
    marker_path = tmp_path / "code-ran"
    (model_copy_path / "custom.py").write_text(REMOTE_CODE.format(marker_path=str(marker_path)))
    config_path = model_copy_path / "config.json"
    config = json.loads(config_path.read_text())
    config["model_type"] = "custom"
    config["auto_map"] = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomModel"}
    config_path.write_text(json.dumps(config))
    assert "--trust-remote-code" in get_error_message(model=model_copy_path)
    assert not marker_path.exists()

    results, _ = run_job("run", **job_flags | {"model": model_copy_path}, order="first", trust_remote_code=True)
    native_results, _ = run_job("run", **job_flags | {"out": tmp_path / "native"}, order="first")
    expected = [(row["demo_ids"], row["output"]) for row in native_results]
    assert [(row["demo_ids"], row["output"]) for row in results] == expected
    assert marker_path.exists()


def test_weights_cannot_run_code(model_copy_path, tmp_path):
    marker_path = tmp_path / "code-ran"

    class TouchWhenUnpickled:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    (model_copy_path / "model.safetensors").unlink()
    torch.save({"lm_head.weight": TouchWhenUnpickled()}, model_copy_path / "pytorch_model.bin")
    with pytest.raises(ShotcallerError, match="cannot be loaded"):
        Selector(data.make_records(3), model=model_copy_path)
    assert not marker_path.exists()

"""The fingerprint of a local model, and the name of an encoder."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from shotcaller.engine import fingerprints, revision
from shotcaller.engine.revision import resolve_encoder_revision, resolve_revision
from shotcaller.errors import ShotcallerError
from shotcaller.hashing import hash_values

FILE_NAMES = ["config.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "additional_chat_templates/a.jinja"]


def write_file(path, content):
    """Write `content` with a fixed modification time, as a container build does."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    os.utime(path, ns=(0, 0))


def get_fingerprint(directory):
    return resolve_revision(str(directory)).fingerprint


@pytest.fixture
def model_directory(tmp_path):
    write_file(tmp_path / "modules.json", json.dumps([{"path": "1_Pooling"}, {"path": "2_Dense"}]).encode())
    for name in FILE_NAMES:
        write_file(tmp_path / name, b"a")
    return tmp_path


@pytest.mark.parametrize("name", FILE_NAMES)
def test_a_change_at_equal_size_and_time_changes_the_fingerprint(model_directory, name):
    fingerprint = get_fingerprint(model_directory)
    write_file(model_directory / name, b"b")
    assert get_fingerprint(model_directory) != fingerprint
    write_file(model_directory / name, b"a")
    assert get_fingerprint(model_directory) == fingerprint


@pytest.mark.parametrize("name", ["checkpoint-500/model.safetensors", "results/summary.json", ".cache/a.json"])
def test_a_subdirectory_that_the_model_does_not_name_is_ignored(model_directory, name):
    fingerprint = get_fingerprint(model_directory)
    write_file(model_directory / name, b"a")
    assert get_fingerprint(model_directory) == fingerprint


def test_the_samples_of_large_weights_touch_every_tensor(tmp_path, monkeypatch):
    for name, value in {
        "MAX_UNSAMPLED_BYTES": 100,
        "EDGE_BYTES": 16,
        "EVEN_SAMPLE_COUNT": 2,
        "SAMPLE_BYTES": 8,
    }.items():
        monkeypatch.setattr(fingerprints, name, value)
    path = tmp_path / "model.safetensors"
    tensors = {f"layer{index}": np.zeros(size, np.float32) for index, size in enumerate([1000, 1, 50, 3, 1000])}
    distinct_fingerprints = set()
    for changes in [{}, *({name: tensor + 1} for name, tensor in tensors.items())]:
        save_file(tensors | changes, path)
        os.utime(path, ns=(0, 0))
        distinct_fingerprints.add(get_fingerprint(tmp_path))
    assert len(distinct_fingerprints) == 1 + len(tensors)

    write_file(path, b"x" * 200)
    with pytest.raises(ShotcallerError, match="cannot be loaded"):
        get_fingerprint(tmp_path)


def test_the_fingerprint_starts_with_that_of_the_first_release(tmp_path):
    write_file(tmp_path / "config.json", b"{}")
    assert get_fingerprint(tmp_path).split("-")[0] == hash_values(str(tmp_path.resolve()), [("config.json", 2, 0)])


def test_the_hub_id_of_an_encoder_may_omit_its_owner(monkeypatch, tmp_path):
    monkeypatch.setattr(revision, "_fetch_hub_commit", lambda name: "commit")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local").mkdir()
    assert resolve_encoder_revision("all-MiniLM-L6-v2").name == "sentence-transformers/all-MiniLM-L6-v2"
    for name in ("bert-base-uncased", "owner/name"):
        assert resolve_encoder_revision(name).name == name
    assert resolve_encoder_revision("local").name == str((tmp_path / "local").resolve())

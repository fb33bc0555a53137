import hashlib
import json

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open

from shotcaller.embeddings.index import EmbeddingIndex
from shotcaller.errors import DamagedFileError, ShotcallerError
from shotcaller.hashing import hash_texts
from shotcaller.storage import Location


def test_an_index_part_has_the_documented_format(tmp_path):
    index = EmbeddingIndex(Location.parse(tmp_path), {"model": "m"})
    index.add_embeddings(np.array([hash_texts("d", "q")], "S16"), np.array([[[1, 2], [3, 4]]], np.float32))
    (part_path,) = tmp_path.glob("*/*")
    with safe_open(part_path, "np") as file:
        assert file.metadata() == {"format": "2", "key": json.dumps({"model": "m"})}
        tensor_names = file.keys()
        assert {name: file.get_tensor(name).tolist() for name in tensor_names if "." not in name} == {
            "hashes": [list(hashlib.blake2b(b"d\xffq", digest_size=16).digest())],
            "demonstrations": [[1, 2]],
            "inputs": [[3, 4]],
            "sums": [[1, 2], [3, 4]],
        }
        assert file.get_tensor("demonstrations.checksums").tolist() == [0x3F800000 + 0x40000000 + 1]
        assert {"hashes.checksums", "inputs.checksums", "sums.checksums"} < set(tensor_names)


@pytest.mark.parametrize("seed", range(10))
def test_the_index_returns_any_subset_and_its_sums(tmp_path, seed):
    rng = np.random.default_rng(seed)
    index = EmbeddingIndex(Location.parse(tmp_path), {})
    # The hashes end in zeros, which NumPy strips from byte strings.
    hashes = np.array([bytes([number]) + bytes(15) for number in range(60)], "S16")
    vectors = rng.normal(size=(60, 2, 300)).astype(np.float32)
    for rows in [*np.split(rng.permutation(50), [7, 30]), np.arange(5)]:
        index.add_embeddings(hashes[rows], vectors[rows])

    pool_rows = np.r_[0, rng.choice(60, rng.integers(1, 200))]
    stored = index.find_embeddings(hashes[pool_rows])
    assert stored.missing_indices.tolist() == np.flatnonzero(pool_rows >= 50).tolist()
    pool_indices = np.flatnonzero(pool_rows < 50)
    expected_vectors = vectors[pool_rows[pool_indices]]
    assert np.array_equal(stored.read_vectors(pool_indices), expected_vectors[:, 0])
    assert np.allclose(stored.compute_sums(pool_indices), expected_vectors.astype(float).sum(0), rtol=0, atol=1e-10)


HASHES = np.array([hash_texts(str(number)) for number in range(3)], "S16")
VECTORS = np.random.default_rng(0).normal(size=(3, 2, 4)).astype(np.float32)


@pytest.fixture
def index(tmp_path):
    index = EmbeddingIndex(Location.parse(tmp_path), {})
    index.add_embeddings(HASHES, VECTORS)
    return index


@pytest.fixture
def part_path(index, tmp_path):
    (path,) = tmp_path.glob("*/*")
    return path


def test_no_flipped_bit_changes_an_embedding(index, part_path):
    content = part_path.read_bytes()
    for offset in range(len(content)):
        damaged_content = bytearray(content)
        damaged_content[offset] ^= 1 << offset % 8
        part_path.write_bytes(damaged_content)
        try:
            stored = index.find_embeddings(HASHES, verifies_vectors=True)
        except ShotcallerError as error:
            assert f"{part_path} has index format" in str(error)
            continue
        if stored.parts:
            assert np.array_equal(stored.read_vectors(np.arange(3)), VECTORS[:, 0])
            assert np.allclose(stored.compute_sums(np.arange(3)), VECTORS.sum(axis=0))
        else:
            assert not part_path.exists()


def test_a_partial_read_verifies_only_its_rows(index, part_path, monkeypatch):
    monkeypatch.setattr("shotcaller.embeddings.index.MAX_PREVERIFIED_BYTES", 0)
    part_path.write_bytes(part_path.read_bytes().replace(VECTORS[1, 0].tobytes(), bytes(16)))
    stored = index.find_embeddings(HASHES, verifies_vectors=True)
    assert np.array_equal(stored.read_vectors(np.array([0, 2])), VECTORS[[0, 2], 0])
    with pytest.raises(DamagedFileError, match=f"{part_path.name} is damaged"):
        stored.read_vectors(np.array([1]))
    assert len(index.find_embeddings(HASHES).missing_indices) == 3


@pytest.mark.parametrize("change", [0, 1e-4, np.nan])
def test_a_part_without_checksums_is_verified_against_its_sums(index, part_path, change, caplog):
    tensors = {name: tensor for name, tensor in safetensors.numpy.load_file(part_path).items() if "." not in name}
    tensors["inputs"][1, 2] += change
    safetensors.numpy.save_file(tensors, part_path, {"format": "2"})
    stored = index.find_embeddings(HASHES, verifies_vectors=True)
    assert len(stored.missing_indices) == (3 if change else 0)
    assert (f"{part_path} is damaged" in caplog.text) == bool(change)

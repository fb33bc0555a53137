"""Tests which examples a `Selector` encodes, and which it reads from the index."""

from collections import UserDict
from functools import partial

import numpy as np
import pytest
import torch
from support import data, models
from support.retrieval import select_ids

from shotcaller import Selector, ShotcallerError
from shotcaller.embeddings import index as index_module
from shotcaller.embeddings.encoders import Encoder


@pytest.fixture
def encoded_ids(monkeypatch):
    """The list to which the id of each encoded pool example is appended."""
    ids = []
    encode_examples = Encoder.encode_examples

    def record_examples(self, examples):
        ids.extend(example.id for example in examples)
        return encode_examples(self, examples)

    monkeypatch.setattr(Encoder, "encode_examples", record_examples)
    return ids


@pytest.fixture
def create_selector(tiny_model_path, tmp_path):
    return partial(Selector, model=tiny_model_path, index=tmp_path / "index")


def test_an_update_encodes_only_the_changes_and_equals_a_rebuild(create_selector, tmp_path, encoded_ids):
    records = data.make_records(30)
    queries = data.make_inputs(20)
    create_selector(records)
    encoded_ids.clear()
    create_selector(records)
    assert encoded_ids == []

    changed_records = records[12:] + data.convert_pairs((records[0]["input"], "corrected"))
    updated_ids = select_ids(create_selector(changed_records), queries)
    assert encoded_ids == [len(changed_records) - 1]
    assert updated_ids == select_ids(create_selector(changed_records, index=tmp_path / "rebuilt"), queries)


def test_embeddings_are_keyed_by_the_settings_that_they_depend_on(create_selector, encoded_ids):
    create_selector(data.make_records(4))
    changes = {"dtype": "bfloat16", "layer": 0, "pooling": "last", "select": "grads-literal", "task": "reverse"}
    for name, value in changes.items():
        encoded_ids.clear()
        create_selector(data.make_records(4), **{name: value})
        assert encoded_ids == [0, 1, 2, 3], name


def test_new_weights_in_the_same_directory_encode_the_pool_again(create_selector, tmp_path, encoded_ids):
    for seed in (0, 1):
        model_path = models.save_model(models.build_random_model("llama", seed, vocab_size=49152), tmp_path / "model")
        create_selector(data.make_records(4), model=model_path)
    assert encoded_ids == [0, 1, 2, 3] * 2


def test_the_inputs_of_a_pool_need_no_second_forward_pass(create_selector):
    records = data.make_records(20)
    selector = create_selector(records)
    tokenizer = selector._runtime.get_tokenizer(selector._pipeline.config.checkpoint)
    demonstrations = tokenizer.encode_texts(["Input: {input}\nOutput: {output}".format(**row) for row in records])
    assert 0 < selector._runtime.computed_tokens < sum(map(len, demonstrations))


def test_an_example_that_the_model_cannot_encode_is_skipped(create_selector, tmp_path):
    model = models.build_random_model("llama", vocab_size=49152)
    _, tokenizer = models.load_reference_model(models.save_model(model, tmp_path / "model"))
    (token_id,) = tokenizer.encode(" poison")
    model.model.embed_tokens.weight[token_id] = torch.inf
    model_path = models.save_model(model, tmp_path / "model")
    records = data.make_records(9)
    queries = data.make_inputs(5)
    with pytest.warns(UserWarning, match="row 9: the model ran out of memory or overflowed"):
        selector = create_selector(records + data.convert_pairs(("a poison", "red")), model=model_path)
    assert select_ids(selector, queries) == select_ids(create_selector(records, model=model_path), queries)


def test_a_newer_index_file_is_rejected_and_a_damaged_one_is_rebuilt(create_selector, tmp_path, monkeypatch, caplog):
    create_selector(data.make_records(4))
    with monkeypatch.context() as patch, pytest.raises(ShotcallerError, match="index format 2, not 0"):
        patch.setattr(index_module, "INDEX_FORMAT", 0)
        create_selector(data.make_records(4))
    (part_path,) = tmp_path.glob("index/*/*.safetensors")
    part_path.write_bytes(part_path.read_bytes()[:-20])
    create_selector(data.make_records(4))
    assert f"{part_path.name} is damaged" in caplog.text
    assert [path == part_path for path in tmp_path.glob("index/*/*.safetensors")] == [False]


# A plugin's fingerprint omits libraries' objects, so this stands for a hosted model that changes behind one function.
ENCODER_STATE = UserDict()


def encode_words(texts):
    """Sum a random vector for each word of each of `texts`, as `ENCODER_STATE` specifies."""
    ENCODER_STATE["texts"].extend(texts)
    rng = np.random.default_rng(ENCODER_STATE["seed"])
    word_vectors = rng.normal(size=(len(data.WORDS), ENCODER_STATE["width"]))
    return np.array([[text.split().count(word) for word in data.WORDS] for text in texts]) @ word_vectors


@pytest.fixture
def create_knn_selector(create_selector):
    """A function that creates a `knn` selector whose custom encoder has the given behavior."""

    def create_with_encoder(records, seed, width=8, **options):
        ENCODER_STATE.update(seed=seed, width=width, texts=[])
        return create_selector(records, **{"select": "knn", "shots": 1, "encoder": encode_words, **options})

    return create_with_encoder


def get_encoder_version(selector):
    return selector._pipeline.config.encoder_spec.version


def test_an_unchanged_custom_encoder_receives_only_a_few_texts_of_the_pool(create_knn_selector):
    records = data.make_records(30) + data.convert_pairs(("unknown words give a zero vector", "red"))
    create_knn_selector(records, seed=0)
    assert len(ENCODER_STATE["texts"]) == len(records)
    assert get_encoder_version(create_knn_selector(records[::-1], seed=0)) == 0
    assert 0 < len(ENCODER_STATE["texts"]) <= 8
    assert set(ENCODER_STATE["texts"]) <= {record["input"] for record in records}
    assert get_encoder_version(create_knn_selector(records[-1:], seed=0)) == 0


@pytest.mark.parametrize("change", [{"seed": 1}, {"seed": 0, "width": 5}], ids=str)
def test_a_changed_custom_encoder_gets_its_own_version(create_knn_selector, tmp_path, change):
    records = data.make_records(30)
    queries = data.make_inputs(10)
    original_ids = select_ids(create_knn_selector(records, seed=0), queries)

    changed_selector = create_knn_selector(records, **change)
    assert get_encoder_version(changed_selector) == 1
    expected_ids = select_ids(create_knn_selector(records, **change, index=tmp_path / "rebuilt"), queries)
    assert select_ids(changed_selector, queries) == expected_ids != original_ids

    assert get_encoder_version(create_knn_selector(records, **change)) == 1
    assert get_encoder_version(create_knn_selector(records, seed=0)) == 0


def test_parts_that_two_encoders_wrote_for_disjoint_pools_are_never_combined(create_knn_selector):
    records = data.make_records(31)
    assert get_encoder_version(create_knn_selector(records[:30], seed=0)) == 0
    assert get_encoder_version(create_knn_selector(records[30:], seed=1)) == 0
    assert get_encoder_version(create_knn_selector(records, seed=0)) == 1


def test_a_changed_custom_encoder_trains_a_retriever_again(create_knn_selector, tmp_path):
    for seed in (0, 1, 0):
        create_knn_selector(data.make_records(12), seed=seed, select="mod", train_budget=1)
    assert len(list(tmp_path.glob("index/learned/mod-*"))) == 2

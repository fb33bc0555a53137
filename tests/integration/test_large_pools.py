"""Tests the parts of preparing a job that must scale to large pools."""

import pickle

import pytest
from support import data

from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.data import store as store_module
from shotcaller.data.example import Example
from shotcaller.data.store import ExampleStore
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.engine.limits import MAX_CACHED_TOKENS
from shotcaller.resolve import resolve_config
from shotcaller.resources import CostModel, estimate_batch_size
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location


@pytest.fixture(scope="module")
def runtime():
    return ModelRuntime()


def resolve_records(records, runtime, **options):
    settings = Settings(**options)
    return resolve_config(settings, read_pool(records, settings), runtime)


def test_a_worker_is_sent_none_of_the_text_of_the_pool(tiny_model_path, runtime, tmp_path):
    records = data.convert_pairs(*[(f"confidential {number}", "yes") for number in range(50)])
    config, pool = resolve_records(records, runtime, model=tiny_model_path)
    payload = pickle.dumps((config, PoolIndex(pool.make_portable(Location.parse(tmp_path / "rows")))))
    assert b"confidential" not in payload
    _, pool_index = pickle.loads(payload)
    assert pool_index.pool.fetch_examples([7])[0].input == "confidential 7"


@pytest.mark.parametrize(
    "answers",
    [
        ["0", "1", "2", "3", "10"],
        ["0", "1", "2", "none", "3"],
        ['{"a": "x"}', '{"a": "y"}', '{"a": 1}', '{"a": "a much longer answer"}'],
        ["Label: a", "Label: b", "Label: c\nand more", "Label: d"],
    ],
)
def test_defaults_do_not_depend_on_the_chunk_size(tiny_model_path, runtime, monkeypatch, answers):
    records = data.convert_pairs(*zip(data.make_inputs(len(answers)), answers, strict=True))
    defaults = []
    for chunk_size in (1, 2, 100):
        monkeypatch.setattr(store_module, "CHUNK_ROWS", chunk_size)
        config, pool = resolve_records(records, runtime, model=tiny_model_path, order="first")
        assert len(next(pool.iter_chunks())) == min(chunk_size, len(answers))
        defaults.append((config.answer_prefix_ids, config.max_new_tokens, config.stops))
    assert defaults[0] == defaults[1] == defaults[2]
    assert config.answer_prefix_ids == runtime.get_prompt_builder(config).find_answer_prefix_ids(set(answers))


def test_the_batch_size_shrinks_with_the_work_but_amortizes_uncached_prefixes(runtime, monkeypatch):
    def get_batch_size(pool_size, **options):
        records = [{"input": "word " * 100 + str(number), "output": "yes"} for number in range(pool_size)]
        config, pool = resolve_records(records, runtime, select="random", **options)
        queries = ExampleStore([Example(0, "a short query")], "queries")
        return estimate_batch_size(CostModel(config, runtime, pool, queries).estimate_selection(config, False))

    assert get_batch_size(50, order="exhaustive") == 1
    assert 1 < get_batch_size(50, order="first") < 5
    assert 5 < get_batch_size(6, order="first") < 100
    monkeypatch.setitem(MAX_CACHED_TOKENS, "cpu", 0)
    assert 100 < get_batch_size(6, order="first") < get_batch_size(50)

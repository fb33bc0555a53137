"""Runs the workers of a sharded GradS job in this process."""

import pytest
from support import data

from shotcaller.actors.shard_search import MergedShardRetriever, QueryEncodeWorker, ShardSearchWorker
from shotcaller.candidates import CandidateMask
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool, read_queries
from shotcaller.prepare import prepare_pool
from shotcaller.resolve import resolve_config
from shotcaller.retrievers.registry import create_retriever
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location

SHARD_COUNT = 4


def run_worker(worker, batches):
    """Process `batches` of input indices, and return a function that reads rows of the output."""
    records = [record for batch in batches for output in worker.process_batch(batch) for record in output]
    return worker.build_table(records).take


def test_merged_shard_results_equal_those_of_the_retriever(tiny_model_path, tmp_path):
    records = [record | {"team": "ab"[index % 2]} for index, record in enumerate(data.make_records(21))]
    query_records = [{"input": "apple", "team": "a"}, records[3], {"input": "river", "team": "unknown"}]
    settings = Settings(model=tiny_model_path, group="team")
    runtime = ModelRuntime()
    config, pool = resolve_config(settings, read_pool(records, settings), runtime)
    pool_index = prepare_pool(config, runtime, pool).pool_index
    queries = read_queries(query_records, settings, is_graded=False)
    matrices_path = Location.parse(tmp_path / "matrices.safetensors")

    read_embeddings = run_worker(QueryEncodeWorker(config, pool_index, queries, matrices_path, runtime), [[0, 1, 2]])
    search_runtime = ModelRuntime()
    search_worker = ShardSearchWorker(
        config, pool_index, read_embeddings, 3, SHARD_COUNT, matrices_path, search_runtime
    )
    read_results = run_worker(search_worker, [range(start, start + 3) for start in range(0, 3 * SHARD_COUNT, 3)])
    merged_retriever = MergedShardRetriever(read_results, 3, SHARD_COUNT)
    merged_retriever.load_results([0, 1, 2], list(queries))

    mask = CandidateMask(pool)
    *results, failed_result = merged_retriever.search(list(queries), 3, mask)
    assert failed_result is None
    expected_results = create_retriever(config, runtime, pool_index).search(queries[:2], 3, mask)
    for actual, expected in zip(results, expected_results, strict=True):
        assert list(actual) == list(expected)
        assert actual == pytest.approx(expected, rel=1e-5)
    assert search_runtime.computed_tokens == 0

"""Searches ten million stored embeddings with `shotcaller select` on Ray, and checks its memory and its selections.

The embeddings are random and are written directly to the index, because only the search is measured.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq
import synthetic
import torch
from measurement import GIB, run_shotcaller
from torch import Tensor
from torch.nn.functional import normalize

from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool, read_queries
from shotcaller.data.example import Example
from shotcaller.embeddings.encoders import GradsEncoder
from shotcaller.engine.layers import merge_attention_heads
from shotcaller.resolve import resolve_config
from shotcaller.runtime import ModelRuntime

HIDDEN_SIZE = 128
PART_SIZE = 20_000
CHECKED_QUERY_COUNT = 32
SHOTS = 3


def iter_random_parts(row_count: int) -> Iterator[tuple[range, Tensor]]:
    """Yield the row ids and the embeddings of each part of a pool of `row_count` rows, identically on every call."""
    for start in range(0, row_count, PART_SIZE):
        row_ids = range(start, min(start + PART_SIZE, row_count))
        yield row_ids, torch.rand(len(row_ids), 2, HIDDEN_SIZE, generator=torch.Generator().manual_seed(start))


def write_encoded_pool(pool_path: Path, encoder: GradsEncoder, row_count: int) -> Tensor:
    """Write `row_count` rows to `pool_path` and their embeddings to the index of `encoder`, and return their means."""
    sums = torch.zeros(2, HIDDEN_SIZE, dtype=torch.float64)
    with pool_path.open("w") as file:
        file.write("input,output\n")
        for row_ids, embeddings in iter_random_parts(row_count):
            examples = [Example(row_id, f"row {row_id}", "yes") for row_id in row_ids]
            file.writelines(f"{example.input},{example.output}\n" for example in examples)
            encoder.index.add_embeddings(encoder.hash_examples(examples), embeddings.numpy())
            sums += embeddings.double().sum(0)
    return sums / row_count


def select_reference(encoder: GradsEncoder, queries: list[Example], row_count: int, means: Tensor) -> list[list[int]]:
    """Return the ids of each query's demonstrations by Equation 2 of GradS, in float64 and without shards."""
    model = encoder.runtime.get_engine(encoder.config.checkpoint).model
    p, m = (matrix.double() for matrix in merge_attention_heads(model, encoder.hidden_state_spec.layer))
    demonstration_mean, query_mean = means
    b = normalize(encoder.encode_queries(queries) - query_mean) @ m.T
    part_scores = []
    part_ids = []
    for row_ids, embeddings in iter_random_parts(row_count):
        d = normalize(embeddings[:, 0] - demonstration_mean)
        s = b @ d.T
        pd = d @ p.T
        squared_norms = b.square().sum(1)[:, None] * pd.square().sum(1) + 2 * s * (b @ p.T @ pd.T) + (s * p.norm()) ** 2
        part_best = (squared_norms.sqrt() * s.sign()).topk(SHOTS)
        part_scores.append(part_best.values)
        part_ids.append(part_best.indices + row_ids.start)
    best_columns = torch.cat(part_scores, dim=1).topk(SHOTS).indices
    # A prompt has its best demonstration last.
    return torch.cat(part_ids, dim=1).gather(1, best_columns).flip(1).tolist()


def main() -> None:
    """Build the index, run the search, and print its usage and its agreement with the reference."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/stored-search"))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--index-memory", type=float, default=0.5)
    args = parser.parse_args()
    index = args.out / "index"
    run_directory = args.out / "run"
    pool_path = args.out / "pool.csv"
    shutil.rmtree(index, ignore_errors=True)
    shutil.rmtree(run_directory, ignore_errors=True)
    args.out.mkdir(parents=True, exist_ok=True)

    settings = Settings(model=str(synthetic.save_tiny_model(args.out / "model", HIDDEN_SIZE)), index=str(index))
    queries_path = synthetic.write_rows(args.out / "queries.csv", 1024, seed=0)
    runtime = ModelRuntime()
    # The index key does not depend on the pool, so the queries serve as a small one.
    config, _ = resolve_config(settings, read_pool(queries_path, settings), runtime)
    encoder = GradsEncoder(config, runtime, is_literal=False)
    means = write_encoded_pool(pool_path, encoder, args.rows)

    path_flags = ["--pool", pool_path, "--queries", queries_path, "--out", run_directory, "--index", index]
    search_flags = ["--model", settings.model, "--index-memory", args.index_memory, "--executor", "ray"]
    usage = run_shotcaller("select", *path_flags, *search_flags)
    stages = json.loads((run_directory / "summary.json").read_text())["stages"]
    assert stages["encode"]["rows"] == 0

    demo_ids = pq.read_table(run_directory / "results")["demo_ids"].to_pylist()[:CHECKED_QUERY_COUNT]
    checked_queries = read_queries(str(queries_path), settings, is_graded=False)[:CHECKED_QUERY_COUNT]
    expected_ids = select_reference(encoder, checked_queries, args.rows, means)
    same_count = sum(actual == expected for actual, expected in zip(demo_ids, expected_ids, strict=True))

    embedding_gib = args.rows * HIDDEN_SIZE * 4 / GIB
    print(f"{args.rows:,} embeddings, {embedding_gib:.1f} GiB, in {stages['search']['shards']} shards")
    print(f"{usage.seconds:.0f} s in total; driver {usage.driver_gib:.2f} GiB")
    print(f"a worker's budget: {args.index_memory + 1 + 50 * args.rows / GIB:.1f} GiB")
    for name, stats in stages.items():
        print(f"{name}: {stats['seconds']:.0f} s; worker {stats.get('memory', 0) / GIB:.2f} GiB")
    print(f"the same selections as float64 for {same_count} of {CHECKED_QUERY_COUNT} queries")


if __name__ == "__main__":
    main()

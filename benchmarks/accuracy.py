"""Runs `shotcaller compare` for each table in docs/results.md. Other flags, such as --model, are passed on."""

import argparse
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import public_data
import pyarrow.parquet as pq
from measurement import SHOTCALLER

from shotcaller.evaluation.statistics import compute_paired_interval, compute_sign_flip_p_value


class Suite(NamedTuple):
    """One comparison: a preset, the numbers of rows to sample, and the flags that name the methods."""

    task: str
    pool_size: int
    query_count: int
    flags: str


AUTO_FLAGS = "--select auto,bm25,knn"
REASONING_FLAGS = "--select random,bm25,knn,mmr,dicl,dpp,grads,grads-literal,answer-aware --likelihood"
GRADS_FLAGS = "--select random,grads,grads-literal"
ORDER_FLAGS = "--select random --shots 4 --order random,first,first-last,exhaustive"
SUITES = {
    "trec": Suite("trec", 1000, 200, AUTO_FLAGS),
    "banking77": Suite("banking77", 1000, 200, AUTO_FLAGS),
    "sst2": Suite("sst2", 1000, 200, AUTO_FLAGS),
    "language-id": Suite("language-id", 500, 120, AUTO_FLAGS),
    "addsub": Suite("addsub", 200, 40, REASONING_FLAGS),
    "commonsense-qa": Suite("commonsense-qa", 200, 40, REASONING_FLAGS),
    "gsm8k": Suite("gsm8k", 150, 16, f"{REASONING_FLAGS} --max-new-tokens 256"),
    "trec-grads": Suite("trec", 1000, 200, GRADS_FLAGS),
    "banking77-grads": Suite("banking77", 1000, 200, GRADS_FLAGS),
    "reverse": Suite("reverse", 100, 100, ORDER_FLAGS),
}


def describe_auto_advantage(run_directory: Path) -> str:
    """Compare `auto` with the better of bm25 and knn in the comparison at `run_directory`."""
    results = pq.read_table(run_directory / "results", columns=["method", "score"]).to_pylist()

    def get_scores(method: str) -> np.ndarray:
        return np.array([result["score"] for result in results if result["method"] == method])

    baseline_scores = max(get_scores("bm25"), get_scores("knn"), key=np.mean)
    differences = get_scores("auto") - baseline_scores
    low, high = compute_paired_interval(differences)
    p_value = compute_sign_flip_p_value(differences)
    error_reduction = differences.mean() / (1 - baseline_scores.mean())
    return (
        f"auto leads by {differences.mean():.1%} ({low:.1%} to {high:.1%}, p {p_value:.3f}): "
        f"{error_reduction:.0%} fewer errors"
    )


def main() -> None:
    """Run the suites that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=public_data.DATA_HELP)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--suite", choices=SUITES, action="append")
    args, extra_flags = parser.parse_known_args()
    for name in args.suite or SUITES:
        suite = SUITES[name]
        if suite.task in public_data.FILES:
            pool, queries = public_data.write_splits(
                args.data, suite.task, suite.pool_size, suite.query_count, args.out, public_data.sample_records
            )
        else:
            pool = f"sample:{suite.task}-pool.csv"
            queries = f"sample:{suite.task}-queries.csv"
        print(f"\n{name}", flush=True)
        job_flags = [f"--out={args.out / name}", f"--pool={pool}", f"--queries={queries}", f"--task={suite.task}"]
        subprocess.run([SHOTCALLER, "compare", *job_flags, *suite.flags.split(), *extra_flags], check=True)
        if suite.flags == AUTO_FLAGS:
            print(describe_auto_advantage(args.out / name), flush=True)


if __name__ == "__main__":
    main()

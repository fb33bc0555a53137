"""Times `shotcaller compare` against one `shotcaller run` for each of its methods and seeds, on the sample data."""

import json
import tempfile
from pathlib import Path
from typing import Any

from measurement import run_shotcaller

SAMPLE_FLAGS = [
    "--pool=sample:tickets-pool.csv",
    "--queries=sample:tickets-queries.csv",
    "--input=ticket",
    "--output=queue",
]


def run_job(command: str, output_directory: Path, index: Path, *flags: str) -> tuple[float, dict[str, Any]]:
    """Run `command` on the sample data with `flags`, and return its duration and its summary."""
    usage = run_shotcaller(command, *SAMPLE_FLAGS, f"--out={output_directory}", f"--index={index}", *flags)
    return usage.seconds, json.loads((output_directory / "summary.json").read_text())


def main() -> None:
    """Print both durations, after checking that the scores are equal."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        compare_seconds, comparison = run_job("compare", root / "grid", root / "grid-index", "--seeds=2")
        separate_seconds = 0.0
        for method in comparison["methods"]:
            select = method["select"]
            if method["method"] != select:  # It is a reference row that `run` cannot compute.
                continue
            for seed, score in enumerate(method["by_seed"]):
                flags = [f"--select={select}", f"--seed={seed}"]
                seconds, summary = run_job("run", root / f"{select}-{seed}", root / "index", *flags)
                assert summary["exact_match"] == score
                separate_seconds += seconds
    speedup = separate_seconds / compare_seconds
    print(f"compare {compare_seconds:.0f} s, separate runs {separate_seconds:.0f} s: {speedup:.1f}x, with equal scores")


if __name__ == "__main__":
    main()

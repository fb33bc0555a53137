"""Times `shotcaller run` on Ray with a tiny model and growing pools, and measures the driver's and workers' memory."""

import argparse
import json
import shutil
from pathlib import Path

import synthetic
from measurement import GIB, print_table_row, run_shotcaller


def main() -> None:
    """Print a table row for each pool size. Flags that are not listed here are passed to the job."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/large-pools"))
    parser.add_argument("--pools", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--queries", type=int, default=100_000)
    args, extra_flags = parser.parse_known_args()
    args.out.mkdir(parents=True, exist_ok=True)
    model = synthetic.save_tiny_model(args.out / "model")
    queries_path = synthetic.write_rows(args.out / f"queries-{args.queries}.csv", args.queries, seed=0)
    job_flags = ["--queries", queries_path, "--model", model, "--max-new-tokens", 2, "--executor", "ray", *extra_flags]

    print_table_row("pool", "total seconds", "seconds by stage", "driver, GiB", "largest worker, GiB")
    for pool_size in args.pools:
        pool_path = synthetic.write_rows(args.out / f"pool-{pool_size}.csv", pool_size, seed=1)
        directory = args.out / str(pool_size)
        shutil.rmtree(directory, ignore_errors=True)
        path_flags = ["--pool", pool_path, "--out", directory / "run", "--index", directory / "index"]
        usage = run_shotcaller("run", *path_flags, *job_flags)

        summary = json.loads((directory / "run" / "summary.json").read_text())
        assert summary["queries"] == args.queries
        assert summary["failed"] == 0
        stage_seconds = ", ".join(f"{name} {seconds:.0f}" for name, seconds in summary["seconds"].items())
        worker_gib = max(stats["memory"] for stats in summary["stages"].values()) / GIB
        print_table_row(
            f"{pool_size:,}", f"{usage.seconds:.0f}", stage_seconds, f"{usage.driver_gib:.2f}", f"{worker_gib:.2f}"
        )


if __name__ == "__main__":
    main()

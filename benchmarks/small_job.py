"""Times a small `shotcaller run --select knn` against plain_script.py, each as a whole process with no index."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import public_data
import pyarrow.parquet as pq
from measurement import SHOTCALLER, time_call

from shotcaller.config.settings import Settings

MAX_NEW_TOKENS = 16


def run_shotcaller_job(pool_path: Path, queries_path: Path, settings: Settings, directory: Path) -> list[str]:
    """Run the job with its index and its results in the empty `directory`, and return its outputs."""
    path_flags = ["--pool", pool_path, "--queries", queries_path, "--out", directory / "run", "--index", directory]
    method_flags = ["--model", settings.model, "--select", "knn", f"--max-new-tokens={MAX_NEW_TOKENS}"]
    subprocess.run([SHOTCALLER, "run", *path_flags, *method_flags], check=True, capture_output=True)
    return pq.read_table(directory / "run" / "results", columns=["output"])["output"].to_pylist()


def run_plain_script(pool_path: Path, queries_path: Path, settings: Settings) -> list[str]:
    """Run plain_script.py with the same models, and return its outputs."""
    script = Path(__file__).with_name("plain_script.py")
    arguments = [pool_path, queries_path, settings.model, settings.encoder, str(settings.shots), str(MAX_NEW_TOKENS)]
    return json.loads(subprocess.run([sys.executable, script, *arguments], check=True, capture_output=True).stdout)


def main() -> None:
    """Alternate the two, and print their median times and the number of equal outputs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=public_data.DATA_HELP)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--pool", type=int, default=200)
    parser.add_argument("--queries", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    settings = Settings(model=args.model)
    job_timings = []
    script_timings = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = public_data.write_splits(args.data, "banking77", args.pool, args.queries, Path(temporary_directory))
        for _ in range(args.repeats):
            job_directory = Path(tempfile.mkdtemp(dir=temporary_directory))
            job_timings.append(time_call(run_shotcaller_job, *paths, settings, job_directory))
            script_timings.append(time_call(run_plain_script, *paths, settings))

    job_seconds = statistics.median(timing.seconds for timing in job_timings)
    script_seconds = statistics.median(timing.seconds for timing in script_timings)
    output_pairs = zip(job_timings[-1].result, script_timings[-1].result, strict=True)
    same_count = sum(output.strip() == expected for output, expected in output_pairs)
    print(f"shotcaller {job_seconds:.1f} s, plain script {script_seconds:.1f} s: {script_seconds / job_seconds:.2f}x")
    print(f"{same_count} of {args.queries} outputs are the same")


if __name__ == "__main__":
    main()

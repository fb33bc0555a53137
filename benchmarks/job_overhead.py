"""Compares each stage of a Ray job, once its worker has started, with the same work in one process without Ray."""

import argparse
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import public_data
import pyarrow.parquet as pq
from measurement import print_table_row, run_shotcaller, time_call

from shotcaller import Selector
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_queries
from shotcaller.embeddings.encoders import GradsEncoder
from shotcaller.generators.base import SamplingParams
from shotcaller.generators.registry import load_local_generator


def run_ray_job(model: str, pool_path: Path, queries_path: Path, directory: Path, worker_count: int) -> dict[str, Any]:
    """Run a job from an empty index under `directory`, and return the statistics of its stages."""
    index = directory / "index"
    run_directory = directory / "run"
    shutil.rmtree(index, ignore_errors=True)
    shutil.rmtree(run_directory, ignore_errors=True)
    path_flags = ["--pool", pool_path, "--queries", queries_path, "--out", run_directory, "--index", index]
    method_flags = ["--model", model, "--order", "first", "--engine", "transformers"]
    run_shotcaller("run", *path_flags, *method_flags, "--executor", "ray", "--workers", worker_count)
    return json.loads((run_directory / "summary.json").read_text())["stages"]


def prepare_direct_stages(
    selector: Selector, queries_path: Path, run_directory: Path, job_batch_size: int
) -> list[tuple[str, str, Callable[[], object]]]:
    """Return the title, the job's stage name and a function for the work of the job in `run_directory`."""
    pipeline = selector._pipeline
    config = pipeline.config
    engine = pipeline.runtime.get_engine(config.checkpoint)

    encoder = GradsEncoder(config, pipeline.runtime, is_literal=False)
    texts = [text for example in pipeline.pool for text in encoder.get_example_texts(example)]
    sequences = config.checkpoint.load_tokenizer().encode_texts(texts)
    engine.encode(sequences[:64], encoder.hidden_state_spec)  # This is the warm-up.

    queries = list(read_queries(str(queries_path), config.settings, is_graded=True))

    def select_in_batches(batch_size: int) -> None:
        for start in range(0, len(queries), batch_size):
            list(pipeline.select_examples(queries[start : start + batch_size]))

    generator = load_local_generator(config.checkpoint)
    params = SamplingParams.from_config(config, pipeline.runtime)
    prompts = pq.read_table(run_directory / "results")["token_ids"].to_pylist()
    return [
        ("encode", "encode", lambda: engine.encode(sequences, encoder.hidden_state_spec).cpu()),
        ("select, in the job's batches", "select", lambda: select_in_batches(job_batch_size)),
        ("select, in one batch", "select", lambda: select_in_batches(len(queries))),
        ("generate", "generate", lambda: generator.complete_prompts(prompts, params)),
    ]


def main() -> None:
    """Print the fraction of the direct throughput that each stage keeps."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=public_data.DATA_HELP)
    parser.add_argument("--out", type=Path, default=Path("runs/job-overhead"))
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--pool", type=int, default=1000)
    parser.add_argument("--queries", type=int, default=64)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2], help="that share this machine")
    args = parser.parse_args()
    pool_path, queries_path = public_data.write_splits(args.data, "banking77", args.pool, args.queries, args.out)
    job_stages = [run_ray_job(args.model, pool_path, queries_path, args.out, count) for count in args.workers]

    selector = Selector(pool_path, model=args.model, order="first", index=args.out / "index")
    runtime = selector._runtime
    job_batch_size = job_stages[0]["select"]["step_rows"]
    direct_stages = prepare_direct_stages(selector, queries_path, args.out / "run", job_batch_size)
    worker_columns = [f"throughput of {count} worker(s)" for count in args.workers]
    print_table_row("stage", "without Ray, s", "tokens a second without Ray", *worker_columns)
    for title, stage_name, run_stage in direct_stages:
        initial_count = runtime.computed_tokens
        seconds = time_call(run_stage).seconds
        token_rate = (runtime.computed_tokens - initial_count) / seconds
        fractions = [f"{seconds / stages[stage_name]['working_seconds']:.0%}" for stages in job_stages]
        print_table_row(title, f"{seconds:.1f}", f"{token_rate:.0f}", *fractions)


if __name__ == "__main__":
    main()

"""Times shotcaller and its baselines on the same token ids and precision, and fails if their results differ."""

import argparse
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import engine_rows
import feature_rows
import public_data
import synthetic
import torch
from context import BenchmarkContext

from shotcaller.config.settings import Settings
from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.engine.hardware import Hardware

PREFILL_WORKLOADS = ["encode", "first", "first-instruction", "first-last", "exhaustive", "one-six"]
ROWS = {
    **{name: partial(engine_rows.measure_prefill, workload_name=name) for name in PREFILL_WORKLOADS},
    "memory": engine_rows.measure_peak_memory,
    "one-query": feature_rows.measure_single_query,
    "fp8": partial(engine_rows.measure_prefill, workload_name="encode", fp8=True),
    "top-k": engine_rows.measure_top_k,
    "labels": feature_rows.measure_label_choice,
    "generate": feature_rows.measure_generation,
    "fp8-picks": feature_rows.measure_fp8_agreement,
    "commands": feature_rows.measure_commands,
}
GPU_ROWS = {"fp8", "top-k"}
DATA_ROWS = {"labels", "generate", "fp8-picks", "commands"}


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", choices=ROWS, action="append", help="(default: all that suit the machine)")
    parser.add_argument("--data", type=Path, help=f"{public_data.DATA_HELP} (default: random token ids)")
    parser.add_argument("--model", help="of the Llama family (default on a GPU: random, in Llama-3.1-8B's shape)")
    parser.add_argument(
        "--vllm-python",
        default=sys.executable if find_spec("vllm") else None,
        help="an interpreter that has vLLM and shotcaller",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def list_default_rows(device: str, *, has_data: bool) -> list[str]:
    """Return the rows that can run on `device`, with or without the public data."""
    excluded_rows = set()
    if device == "cpu":
        excluded_rows |= GPU_ROWS
    if not has_data:
        excluded_rows |= DATA_ROWS
    return [name for name in ROWS if name not in excluded_rows]


def main() -> None:
    """Run the rows that the command line names, and exit with the failures."""
    args = parse_arguments()
    device = Hardware.detect().device
    with tempfile.TemporaryDirectory() as temporary_directory:
        if args.model:
            model = args.model
        elif device == "cuda":
            model = synthetic.save_llama_8b_shape(Path(temporary_directory, "8b"))
        else:
            model = Settings().model
        context = BenchmarkContext(args, Checkpoint.inspect(str(model), device), Path(temporary_directory))
        hardware = torch.cuda.get_device_name() if context.uses_gpu else f"{torch.get_num_threads()} CPU threads"
        print(f"{model}, {context.checkpoint.dtype}, {hardware}; matmul rate {context.matmul_rate / 1e9:,.0f} GFLOP/s")
        try:
            for name in args.row or list_default_rows(device, has_data=bool(args.data)):
                print(f"\n{name}", *ROWS[name](context), sep="\n  ", flush=True)
        finally:
            context.release_memory()
    if context.failures:
        sys.exit("; ".join(context.failures))


if __name__ == "__main__":
    main()

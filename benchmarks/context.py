"""The state that the rows of the speed benchmark share: one model's weights, its engines, baselines and failures."""

import argparse
import copy
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import public_data
import torch
from baselines import TransformersBaseline, VllmClient, measure_matmul_rate, start_vllm
from measurement import Timing, time_call
from workloads import Workload, build_workloads

from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.engine.engine import Engine

# The maximum relative error between two implementations, by dtype.
TOLERANCES = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.15}
# A run that takes this long is steady enough without repeats.
MAX_REPEATED_SECONDS = 45

type Implementation = Callable[[], Timing[Any]]


def create_implementation(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Implementation:
    """Return an implementation that times `function(*args, **kwargs)`."""
    return partial(time_call, function, *args, **kwargs)


class BenchmarkContext:
    """Loads `checkpoint` once for all rows. `args` are the flags of speed.py."""

    def __init__(self, args: argparse.Namespace, checkpoint: Checkpoint, temporary_directory: Path) -> None:
        self.args = args
        self.checkpoint = checkpoint
        self.temporary_directory = temporary_directory
        self.uses_gpu = checkpoint.device == "cuda"
        self.tolerance = TOLERANCES[checkpoint.dtype]
        self.failures: list[str] = []
        self.model = checkpoint.load_model()
        self.transformers = TransformersBaseline(self._copy_modules())
        self.engine = self.create_engine()
        self.matmul_rate = measure_matmul_rate(self.model.device, self.model.dtype)
        self._vllm_process = ExitStack()
        self._vllm_clients: dict[str, VllmClient] = {}

    @cached_property
    def corpus_ids(self) -> np.ndarray:
        """The tokens that workloads are drawn from: GSM8K, or random ids if there is no --data."""
        if not self.args.data:
            return np.random.default_rng(0).integers(5, self.model.config.vocab_size, 10**6)
        records = public_data.sample_plain_records(self.args.data, "gsm8k", "train", 2000)
        texts = [" ".join(record.values()) for record in records]
        return np.concatenate(self.checkpoint.load_tokenizer().encode_texts(texts))

    @cached_property
    def workloads(self) -> dict[str, Workload]:
        """The workload of each prefill row."""
        return build_workloads(self.corpus_ids, self.checkpoint.device, self.args.seed)

    def time_implementations(self, implementations: dict[str, Implementation]) -> dict[str, Timing[Any]]:
        """Return the median time and the last result of each of `implementations`.

        Their runs alternate, because a machine's speed drifts.
        """
        durations: dict[str, list[float]] = {name: [] for name in implementations}
        results = {}
        for _ in range(self.args.repeats):
            for name, run_implementation in implementations.items():
                if max(durations[name], default=0) < MAX_REPEATED_SECONDS:
                    seconds, results[name] = run_implementation()
                    durations[name].append(seconds)
        return {name: Timing(statistics.median(durations[name]), results[name]) for name in implementations}

    def check_condition(self, condition: bool, failure_message: str) -> None:
        """Record `failure_message` unless `condition` is true."""
        if not condition:
            self.failures.append(failure_message)

    def create_engine(self, *, fp8: bool = False) -> Engine:
        """Return a new engine on the shared weights. On a GPU it is compiled, as it is in a long job."""
        engine = Engine(self._copy_modules(), fp8=fp8)
        if self.uses_gpu:
            engine.runner.compile_layers()
        return engine

    def get_vllm_client(self, runner: str) -> VllmClient:
        """Return a client of vLLM's `runner`. One vLLM cannot both encode and generate, and only one runs at a time."""
        if runner not in self._vllm_clients:
            self.release_memory()
            vllm = start_vllm(self.args.vllm_python, self.checkpoint, runner)
            self._vllm_clients[runner] = self._vllm_process.enter_context(vllm)
        return self._vllm_clients[runner]

    def release_memory(self) -> None:
        """Stop vLLM, and return PyTorch's cached GPU memory."""
        self._vllm_process.close()
        self._vllm_clients.clear()
        torch.cuda.empty_cache()

    def _copy_modules(self) -> Any:
        """Return a copy of the model that shares its parameters."""
        return copy.deepcopy(self.model, memo={id(parameter): parameter for parameter in self.model.parameters()})

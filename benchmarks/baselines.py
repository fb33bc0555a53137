"""What shotcaller is measured against: efficient use of transformers, vLLM, and the rate of matrix multiplication."""

import json
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from measurement import time_call
from torch import Tensor

from shotcaller.engine.checkpoint import Checkpoint

type Sequences = Sequence[np.ndarray]


def measure_matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the operations per second of `device` in `dtype`, over long enough for a GPU to throttle."""
    size, repeat_count = (8192, 1500) if device.type == "cuda" else (2048, 30)
    left, right, product = torch.randn(3, size, size, device=device, dtype=dtype)

    def multiply_matrices(count: int) -> None:
        for _ in range(count):
            torch.mm(left, right, out=product)

    multiply_matrices(1)
    return 2 * size**3 * repeat_count / time_call(multiply_matrices, repeat_count).seconds


class TransformersBaseline:
    """Runs `model` on length-sorted batches, and computes logits only at the positions that are read.

    Padding is on the right and needs no mask, so attention uses the causal kernel.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._batch_sizes = (8, 16, 32, 64, 128) if model.device.type == "cuda" else (1, 2, 4, 8, 16)

    def find_best_batch_size(self, sequences: Sequences) -> int:
        """Time each batch size on those of `sequences` nearest the median length, which pad as real batches do."""
        sorted_sequences = sorted(sequences, key=len)
        median_length = len(sorted_sequences[len(sequences) // 2])
        max_batch_size = self._batch_sizes[-1]
        sample_size = min(2 * max_batch_size, max(4, 200 * max_batch_size // median_length))
        start = max(0, len(sequences) - sample_size) // 2
        sample = sorted_sequences[start : start + sample_size]
        self.encode(sample[:1], 1)  # This is the warm-up.
        return min(self._batch_sizes, key=lambda batch_size: time_call(self.encode, sample, batch_size).seconds)

    def encode(self, sequences: Sequences, batch_size: int) -> Tensor:
        """Return the final hidden state of the last token of each of `sequences`."""

        def get_batch_embeddings(rows: list[int], states: Tensor) -> Tensor:
            return _select_last_states(sequences, rows, states).float()

        return self._run_batches(sequences, batch_size, get_batch_embeddings)

    def compute_entropy(self, sequences: Sequences, batch_size: int) -> Tensor:
        """Return the entropy of the token after each of `sequences`."""

        def compute_batch_entropy(rows: list[int], states: Tensor) -> Tensor:
            log_probabilities = self._compute_log_probabilities(_select_last_states(sequences, rows, states))
            return -(log_probabilities.exp() * log_probabilities).sum(-1)

        return self._run_batches(sequences, batch_size, compute_batch_entropy)

    def compute_log_likelihood(self, prompts: Sequences, continuations: Sequences, batch_size: int) -> Tensor:
        """Return the log probability of each of `continuations` after the corresponding one of `prompts`."""

        def sum_log_probabilities(rows: list[int], states: Tensor) -> Tensor:
            lengths = [len(continuations[row]) for row in rows]
            output_states = [
                row_states[len(prompts[row]) - 1 :][:length]
                for row, row_states, length in zip(rows, states, lengths, strict=True)
            ]
            log_probabilities = self._compute_log_probabilities(torch.cat(output_states))
            target_ids = np.concatenate([continuations[row] for row in rows]).tolist()
            target_log_probabilities = log_probabilities[range(len(target_ids)), target_ids]
            return torch.stack([row_values.sum() for row_values in target_log_probabilities.split(lengths)])

        sequences = [
            np.concatenate([prompt, continuation[:-1]])
            for prompt, continuation in zip(prompts, continuations, strict=True)
        ]
        return self._run_batches(sequences, batch_size, sum_log_probabilities)

    def generate(self, prompts: Sequence[list[int]], batch_size: int, **options: Any) -> list[list[int]]:
        """Return the greedy continuation of each of `prompts`. `options` go to the model's `generate`."""
        outputs = {}
        for rows in _batch_rows_by_length(prompts, batch_size):
            padded_length = len(prompts[rows[-1]])
            padded_prompts = [[-1] * (padded_length - len(prompts[row])) + prompts[row] for row in rows]
            input_ids = torch.tensor(padded_prompts).to(self._model.device)
            output_ids = self._model.generate(
                input_ids.clamp(min=0), attention_mask=input_ids >= 0, do_sample=False, **options
            )
            outputs.update(zip(rows, output_ids[:, padded_length:].tolist(), strict=True))
        return [outputs[row] for row in range(len(prompts))]

    def _compute_log_probabilities(self, states: Tensor) -> Tensor:
        return self._model.lm_head(states).float().log_softmax(-1)

    @torch.inference_mode()
    def _run_batches(
        self, sequences: Sequences, batch_size: int, compute_results: Callable[[list[int], Tensor], Tensor]
    ) -> Tensor:
        batches = _batch_rows_by_length(sequences, batch_size)
        results = []
        for rows in batches:
            padded_length = len(sequences[rows[-1]])
            padded_ids = np.stack([np.pad(sequences[row], (0, padded_length - len(sequences[row]))) for row in rows])
            input_ids = torch.from_numpy(padded_ids).to(self._model.device, torch.int64)
            states = self._model.base_model(input_ids=input_ids, use_cache=False).last_hidden_state
            results.append(compute_results(rows, states))
        return torch.cat(results)[np.argsort(np.concatenate(batches))].cpu()


def _batch_rows_by_length(sequences: Sequence[Any], batch_size: int) -> list[list[int]]:
    rows = sorted(range(len(sequences)), key=lambda row: len(sequences[row]))
    return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]


def _select_last_states(sequences: Sequences, rows: list[int], states: Tensor) -> Tensor:
    return states[range(len(rows)), [len(sequences[row]) - 1 for row in rows]]


class VllmResponse(NamedTuple):
    """The duration of a request as vLLM's process measured it, its results, and the tokens that were not cached."""

    seconds: float
    values: Tensor
    computed_token_count: int


type VllmClient = Callable[[str, Sequences], VllmResponse]


@contextmanager
def start_vllm(python: str, checkpoint: Checkpoint, runner: str) -> Iterator[VllmClient]:
    """Run vLLM's `runner` for `checkpoint` under the interpreter `python`, and yield a function that sends requests."""
    script = Path(__file__).with_name("vllm_worker.py")
    command = [python, str(script), checkpoint.name, checkpoint.dtype, checkpoint.device, runner]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def send_request(mode: str, sequences: Sequences) -> VllmResponse:
            request = [mode, [token_ids.tolist() for token_ids in sequences]]
            print(json.dumps(request), file=process.stdin, flush=True)
            seconds, values, computed_token_count = json.loads(process.stdout.readline())
            return VllmResponse(seconds, torch.tensor(values), computed_token_count)

        # This request waits for the start-up, and is the warm-up.
        send_request("encode" if runner == "pooling" else "top-20", [np.arange(5, 200)] * 2)
        yield send_request

"""Batching, sampling and stopping for the generators that run their own decoding loop in PyTorch."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from shotcaller.engine.batching import Batch, Branch, pack_padded_batches
from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.engine.memory import MemoryBudget, MemoryProfile
from shotcaller.generators.base import SamplingParams
from shotcaller.generators.local import GeneratedTokens, LocalGenerator, derive_prompt_seed
from shotcaller.prompts.builder import PromptBuilder

MAX_BATCH_ROWS = {"cpu": 64, "cuda": 256}  # larger batches decode little faster
STOP_CHECK_TOKEN_COUNT = 4


class BatchedGenerator(LocalGenerator):
    """Generates with `model`, in padded batches that shrink if the device runs out of memory."""

    max_padding_fraction: ClassVar[float]

    def __init__(self, checkpoint: Checkpoint, model: Any, prompt_builder: PromptBuilder | None = None) -> None:
        super().__init__(checkpoint, prompt_builder)
        self.model = model
        self.memory_profile = MemoryProfile.from_model(model)
        self.memory_budget = MemoryBudget(model, self.memory_profile)

    @abstractmethod
    def _generate_batch(self, prompts: list[list[int]], params: SamplingParams) -> Iterator[GeneratedTokens]:
        """Yield the new tokens of each of `prompts`, which are decoded together."""

    def _compute_row_cost(self, prompt_length: int, params: SamplingParams) -> float:
        """Return the memory that one row of a batch takes, in the units of `MemoryProfile`."""
        return (prompt_length + params.max_new_tokens) * self.memory_profile.cached_token_cost

    def _generate_tokens(self, prompts: Sequence[list[int]], params: SamplingParams) -> Iterator[GeneratedTokens]:
        compute_row_cost = partial(self._compute_row_cost, params=params)

        def pack_batches(indices: Sequence[int], max_cost: float) -> Iterator[Batch]:
            max_length = max(len(prompts[index]) for index in indices)
            max_useful_cost = MAX_BATCH_ROWS[self.model.device.type] * compute_row_cost(max_length)
            branches = [Branch(np.array(prompts[index]), 0, [index]) for index in indices]
            return pack_padded_batches(
                branches, min(max_cost, max_useful_cost), compute_row_cost, self.max_padding_fraction
            )

        def process_batch(batch: Batch) -> Iterator[GeneratedTokens]:
            indices = batch.rows
            for batch_index, token_ids in self._generate_batch([prompts[index] for index in indices], params):
                yield indices[batch_index], token_ids

        return self.memory_budget.iter_batch_results(range(len(prompts)), pack_batches, process_batch)

    def _create_random_streams(self, prompts: list[list[int]], params: SamplingParams) -> list[torch.Generator]:
        device = self.model.device
        return [torch.Generator(device).manual_seed(derive_prompt_seed(prompt, params)) for prompt in prompts]

    def _is_finished(self, token_ids: list[int], params: SamplingParams) -> bool:
        if token_ids[-1] in self.eos_token_ids or len(token_ids) == params.max_new_tokens:
            return True
        # Decoding a long output at every step would cost more than the model, so its last tokens are checked first.
        tail = self.tokenizer.decode_tokens(token_ids[-STOP_CHECK_TOKEN_COUNT:])
        may_end_in_stop = any(stop[-1] in tail for stop in params.stops)
        return may_end_in_stop and self._has_reached_stop(token_ids, params)


def add_gumbel_noise(logits: Tensor, temperature: float, random_streams: Sequence[torch.Generator]) -> Tensor:
    """Return `logits` plus noise, so that the argmax of each row is a sample at `temperature`.

    Each row draws from its own entry of `random_streams`, so its samples do not depend on its batch.
    """
    if not temperature:
        return logits
    noise = torch.stack([torch.empty_like(logits[0]).exponential_(generator=stream) for stream in random_streams])
    return logits - temperature * noise.log()

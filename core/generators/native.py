"""Generation on shotcaller's engine: prompts share their prefixes, and a row leaves its batch when it finishes."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.engine.engine import Engine
from shotcaller.engine.memory import copy_to_device
from shotcaller.engine.runner import ForwardBatch
from shotcaller.generators.base import SamplingParams
from shotcaller.generators.batched import BatchedGenerator, add_gumbel_noise
from shotcaller.generators.kv_cache import DecodingCache
from shotcaller.generators.local import GeneratedTokens
from shotcaller.prompts.builder import PromptBuilder

PREFILL_MEMORY_FRACTION = 0.25  # of the memory budget; the KV cache that the prefill fills gets the rest


class NativeGenerator(BatchedGenerator):
    """Generates with `engine`, whose model must support prefix caching."""

    max_padding_fraction = 0.6  # only the KV cache is padded

    def __init__(self, checkpoint: Checkpoint, engine: Engine, prompt_builder: PromptBuilder | None = None) -> None:
        super().__init__(checkpoint, engine.model, prompt_builder)
        self.engine = engine
        max_cost = self.memory_budget.max_cost
        self.memory_budget.max_cost = (1 - PREFILL_MEMORY_FRACTION) * max_cost
        engine.memory_budget.max_cost = PREFILL_MEMORY_FRACTION * max_cost

    def _compute_row_cost(self, prompt_length: int, params: SamplingParams) -> float:
        return super()._compute_row_cost(prompt_length, params) + self.memory_profile.logits_cost

    @torch.inference_mode()
    def _generate_batch(self, prompts: list[list[int]], params: SamplingParams) -> Iterator[GeneratedTokens]:
        cache = DecodingCache(self.engine, [np.array(prompt, np.int32) for prompt in prompts], params.max_new_tokens)
        logits = self._prefill_cache(cache)
        random_streams = self._create_random_streams(prompts, params)
        outputs: list[list[int]] = [[] for _ in prompts]
        prompt_indices = np.arange(len(prompts))  # of the rows in the cache
        while True:
            active_streams = [random_streams[index] for index in prompt_indices]
            scores, next_ids = add_gumbel_noise(logits, params.temperature, active_streams).max(dim=1)
            is_active = ~scores.isnan().cpu().numpy()  # a row that overflowed is dropped without an output
            for row, (index, token_id) in enumerate(zip(prompt_indices.tolist(), next_ids.tolist(), strict=True)):
                outputs[index].append(token_id)
                if is_active[row] and self._is_finished(outputs[index], params):
                    is_active[row] = False
                    yield index, outputs[index]
            if not is_active.any():
                return
            kept_rows = cache.advance_step(is_active)
            prompt_indices = prompt_indices[kept_rows]
            logits = self._compute_next_logits(next_ids[None, kept_rows], cache)

    def _prefill_cache(self, cache: DecodingCache) -> Tensor:
        """Fill `cache` with the keys and values of its prompts, and return the logits of their first new tokens."""
        previous_budget = copy.copy(self.engine.memory_budget)
        logits = self.engine.prefill(cache.prompts, cache.create_kv_callback)
        if self.engine.memory_budget.skipped_count > previous_budget.skipped_count and len(cache.prompts) > 1:
            # The error makes the caller retry with fewer rows, and so with a smaller cache.
            self.engine.memory_budget = previous_budget
            raise torch.OutOfMemoryError("the KV cache leaves no memory for the prefill")
        return logits

    def _compute_next_logits(self, token_ids: Tensor, cache: DecodingCache) -> Tensor:
        """Return the logits that follow `token_ids`, which has one token for each row of `cache`."""
        device = self.engine.device
        output_indices = torch.arange(len(cache.lengths), device=device)
        position_ids = copy_to_device(cache.lengths[None] - 1, device)
        batch = ForwardBatch(token_ids, output_indices, position_ids, cache.compute_attention)
        return self.engine.runner.compute_logits(batch).float()

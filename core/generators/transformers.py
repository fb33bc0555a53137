"""Generation with the `generate` method of transformers, for models that the native generator does not support."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from shotcaller.engine.batching import MAX_PADDING_FRACTION
from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.generators.base import SamplingParams
from shotcaller.generators.batched import BatchedGenerator, add_gumbel_noise
from shotcaller.generators.local import GeneratedTokens
from shotcaller.prompts.builder import PromptBuilder

MIN_FINISHED_FRACTION = 0.1  # of a batch's rows, from which it is faster to restart `generate` without them
# Newer releases of transformers rename this argument of `generate`, and the field of its result.
CACHE_ARGUMENT = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"


class TransformersGenerator(BatchedGenerator):
    """Generates with `model.generate`, on left-padded batches."""

    max_padding_fraction = MAX_PADDING_FRACTION

    def __init__(self, checkpoint: Checkpoint, model: Any, prompt_builder: PromptBuilder | None = None) -> None:
        super().__init__(checkpoint, model, prompt_builder)
        # The checkpoint's own configuration may ask for sampling or a repetition penalty.
        model.generation_config = GenerationConfig(do_sample=False, return_dict_in_generate=True)

    def _compute_row_cost(self, prompt_length: int, params: SamplingParams) -> float:
        attention_cost = prompt_length**2 * self.memory_profile.attention_pair_cost
        return super()._compute_row_cost(prompt_length, params) + prompt_length + attention_cost

    def _generate_batch(self, prompts: list[list[int]], params: SamplingParams) -> Iterator[GeneratedTokens]:
        device = self.model.device
        input_ids, attention_mask = _pad_prompts(prompts, device)
        max_length = input_ids.shape[1] + params.max_new_tokens
        random_streams = self._create_random_streams(prompts, params)
        outputs: list[list[int]] = [[] for _ in prompts]
        prompt_indices = list(range(len(prompts)))  # of the rows in the batch
        finished_indices: set[int] = set()  # those of `prompt_indices` whose outputs are complete
        cache = None

        def add_noise(input_ids: Tensor, scores: Tensor) -> Tensor:
            return add_gumbel_noise(scores, params.temperature, [random_streams[index] for index in prompt_indices])

        def record_step(input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
            for index, token_id in zip(prompt_indices, input_ids[:, -1].tolist(), strict=True):
                if index not in finished_indices:
                    outputs[index].append(token_id)
                    if self._is_finished(outputs[index], params):
                        finished_indices.add(index)
            should_pause = len(finished_indices) >= MIN_FINISHED_FRACTION * len(prompt_indices)
            return torch.full((len(prompt_indices),), should_pause, device=device)

        # `generate` keeps computing the rows that have finished, so it is paused and restarted without them.
        while True:
            result = self.model.generate(
                input_ids=input_ids,
                attention_mask=attention_mask,
                **{CACHE_ARGUMENT: cache},
                max_new_tokens=max_length - input_ids.shape[1],
                logits_processor=LogitsProcessorList([add_noise]),
                stopping_criteria=StoppingCriteriaList([record_step]),
            )
            yield from ((index, outputs[index]) for index in sorted(finished_indices))
            kept_rows = [row for row, index in enumerate(prompt_indices) if index not in finished_indices]
            if not kept_rows:
                return
            prompt_indices = [prompt_indices[row] for row in kept_rows]
            finished_indices.clear()
            input_ids = result.sequences[kept_rows]
            new_token_count = input_ids.shape[1] - attention_mask.shape[1]
            attention_mask = pad(attention_mask[kept_rows], (0, new_token_count), value=1)
            cache = result.get(CACHE_ARGUMENT)
            if cache is not None:
                cache.reorder_cache(torch.tensor(kept_rows, device=device))


def _pad_prompts(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the token ids of `prompts`, padded on the left, and their attention mask."""
    max_length = max(len(prompt) for prompt in prompts)
    input_ids = [[0] * (max_length - len(prompt)) + prompt for prompt in prompts]
    attention_mask = [[0] * (max_length - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(input_ids, device=device), torch.tensor(attention_mask, device=device)

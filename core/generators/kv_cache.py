"""The KV cache of the rows that are being decoded, and the attention of each row's newest token over it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from shotcaller.engine.attention import KVCallback
from shotcaller.engine.batching import Batch
from shotcaller.engine.engine import Engine
from shotcaller.engine.layers import get_decoder_layers
from shotcaller.engine.memory import copy_to_device
from shotcaller.prompts.tokenizer import TokenIds

GROWTH_TOKEN_COUNT = 64  # the cache grows by this many positions at a time, since growing copies it


class _StepIndices(NamedTuple):
    """The index tensors of one decoding step, which all layers on one device with one window share."""

    rows: Tensor
    newest_positions: Tensor
    attention_mask: Tensor


class DecodingCache:
    """Holds the keys and values of `prompts` and of up to `max_new_tokens` further tokens.

    Each layer is one tensor of shape [2 (keys and values), rows, heads, positions, head size].
    """

    def __init__(self, engine: Engine, prompts: Sequence[TokenIds], max_new_tokens: int) -> None:
        self.prompts = prompts
        self.device = engine.device
        self.lengths = np.array([len(prompt) for prompt in prompts])
        profile = engine.memory_profile
        capacity = self.lengths.max() + min(max_new_tokens, GROWTH_TOKEN_COUNT)
        shape = (2, len(prompts), profile.kv_head_count, capacity, profile.head_size)
        self.layers = [
            next(layer.parameters()).new_zeros(shape, dtype=engine.model.dtype)
            for layer in get_decoder_layers(engine.model)
        ]
        self._step_indices: dict[tuple[torch.device, int | None], _StepIndices] = {}

    def create_kv_callback(self, batch: Batch) -> KVCallback:
        """Return a callback that copies the keys and values of the prefill `batch` into the cache."""
        paths = batch.get_row_paths(self.prompts)
        rows = np.repeat(batch.rows, [len(path) for path in paths])
        positions = np.concatenate([np.arange(len(path)) for path in paths])
        indices = copy_to_device(np.stack([rows, positions, np.concatenate(paths)]), self.device)

        def store_layer(layer_index: int, key: Tensor, value: Tensor) -> None:
            rows, positions, token_indices = indices.to(key.device)
            for cached, computed in zip(self.layers[layer_index], (key, value), strict=True):
                cached[rows, :, positions] = computed[token_indices]

        return store_layer

    def advance_step(self, is_active: np.ndarray) -> np.ndarray:
        """Drop the rows where `is_active` is false, and make room for one more token in the others.

        The last active rows move into the gaps. Return the previous index of each remaining row.
        """
        active_count = is_active.sum()
        gap_indices = np.flatnonzero(~is_active[:active_count])
        moved_indices = active_count + np.flatnonzero(is_active[active_count:])
        previous_indices = np.arange(active_count)
        previous_indices[gap_indices] = moved_indices
        self.lengths = self.lengths[previous_indices] + 1
        self._step_indices = {}
        max_length = self.lengths.max()
        for layer_index, layer in enumerate(self.layers):
            if len(gap_indices):
                layer[:, gap_indices] = layer[:, moved_indices]
            layer = layer[:, :active_count]
            if max_length > layer.shape[3]:
                layer = pad(layer, (0, 0, 0, GROWTH_TOKEN_COUNT))
            self.layers[layer_index] = layer
        return previous_indices

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Store the `key` and `value` of each row's newest token, and return the attention output for `query`."""
        rows, newest_positions, attention_mask = self._get_step_indices(query.device, window)
        keys, values = self.layers[layer_index][:, :, :, : attention_mask.shape[-1]]
        keys[rows, :, newest_positions] = key
        values[rows, :, newest_positions] = value
        # The query heads that share a key head become that head's queries, so the cache is never repeated.
        grouped_query = query.unflatten(1, (key.shape[1], -1))
        return scaled_dot_product_attention(grouped_query, keys, values, attention_mask, scale=scale).flatten(1, 2)

    def _get_step_indices(self, device: torch.device, window: int | None) -> _StepIndices:
        if (device, window) not in self._step_indices:
            newest_positions = copy_to_device(self.lengths - 1, device)
            distances = newest_positions[:, None, None, None] - torch.arange(int(self.lengths.max()), device=device)
            attention_mask = (distances >= 0) & (distances < (window or torch.inf))
            rows = torch.arange(len(self.lengths), device=device)
            self._step_indices[device, window] = _StepIndices(rows, newest_positions, attention_mask)
        return self._step_indices[device, window]

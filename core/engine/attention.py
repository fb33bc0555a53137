"""Attention over a packed prefix tree. Queries, keys and values have the shape [tokens, heads, head size]."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from shotcaller.engine.batching import NOT_CACHED, TreeBatch
from shotcaller.engine.memory import copy_to_device
from shotcaller.engine.prefix_cache import PrefixCache

# The number of queries in one masked attention call, by device type.
BLOCK_TOKENS = {"cpu": 64, "cuda": 1024}
# A long branch that computes at least this fraction of its tokens is faster in an unmasked call of its own.
MIN_CAUSAL_BLOCK_FRACTION = 0.8

# Receives a layer's index, and its keys and values at every flat index of the tree.
type KVCallback = Callable[[int, Tensor, Tensor], None]


class _Block(NamedTuple):
    """The computed tokens from `start` to `end`, and the flat indices of the keys that they may attend to."""

    start: int
    end: int
    key_indices: Tensor
    mask: Tensor | None  # None selects the causal kernel.


class _FlashLayout(NamedTuple):
    """The arguments of the variable-length flash kernel, for which each branch is one sequence."""

    key_indices: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    max_query_count: int


def can_use_flash(model: Any, head_size: int) -> bool:
    """Return whether the flash kernel supports the device and the dtype of `model`, and `head_size`."""
    return (
        model.device.type == "cuda"
        and model.dtype in (torch.bfloat16, torch.float16)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(model.device)[0] >= 8
        and head_size <= 256
        and head_size % 8 == 0
    )


class TreeAttention:
    """The attention function of one `tree`. Its index tensors are built once for each device and serve every layer.

    `prefix_cache` holds the tree's cached tokens, and `kv_callback` receives the keys and values of each layer.
    """

    def __init__(
        self,
        tree: TreeBatch,
        uses_flash: bool,
        prefix_cache: PrefixCache | None = None,
        kv_callback: KVCallback | None = None,
    ) -> None:
        has_cached_tokens = tree.computed_token_count < tree.token_count
        self._tree = tree
        self._uses_flash = uses_flash
        self._prefix_cache = prefix_cache if has_cached_tokens else None
        self._kv_callback = kv_callback
        self._max_path_length = max(map(len, tree.paths))
        self._layouts: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Return the attention output of the computed tokens in `layer`, within the sliding `window` if it has one."""
        if self._prefix_cache:
            slots, order = self._get_layout(self._build_merge_indices, query.device)
            cached_key, cached_value = self._prefix_cache.layers[layer]
            key = torch.cat([key, cached_key.index_select(0, slots)]).index_select(0, order)
            value = torch.cat([value, cached_value.index_select(0, slots)]).index_select(0, order)
        if self._kv_callback:
            self._kv_callback(layer, key, value)
        if window is not None and window >= self._max_path_length:
            window = None
        if self._uses_flash and window is None:
            return self._attend_with_flash(query, key, value, scale)
        return self._attend_in_blocks(query, key, value, scale, window)

    def _get_layout[T](self, build_layout: Callable[..., T], *arguments: Any) -> T:
        """Return `build_layout(*arguments)`, which is computed only once."""
        cache_key = (build_layout.__name__, *arguments)
        if cache_key not in self._layouts:
            self._layouts[cache_key] = build_layout(*arguments)
        return self._layouts[cache_key]

    @cached_property
    def _query_offsets(self) -> np.ndarray:
        """The index of each branch's first token among the computed tokens, followed by their count."""
        return self._tree.computed_indices.searchsorted(self._tree.offsets).astype(np.int32)

    def _build_merge_indices(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the cache slots to read, and the permutation from computed-then-cached order to tree order."""
        slots = self._tree.cache_slots
        is_cached = slots != NOT_CACHED
        order = np.argsort(is_cached, kind="stable").argsort()
        return copy_to_device(slots[is_cached], device), copy_to_device(order, device)

    def _attend_in_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        # Query heads that share a key head form the batch dimension, so no kernel needs a copy of the keys. Both views
        # have the shape [group size, key heads, tokens, head size].
        kv_head_count = key.shape[1]
        grouped_query = query.unflatten(1, (kv_head_count, -1)).permute(2, 1, 0, 3)
        grouped_output = output.unflatten(1, (kv_head_count, -1)).permute(2, 1, 0, 3)
        group_size = len(grouped_query)

        for start, end, key_indices, mask in self._get_layout(self._build_blocks, query.device, window):
            block_key = key.index_select(0, key_indices).transpose(0, 1).expand(group_size, -1, -1, -1)
            block_value = value.index_select(0, key_indices).transpose(0, 1).expand(group_size, -1, -1, -1)
            # The causal kernel needs a query for every key. The keys of a shared prefix get the preceding queries as
            # placeholders, whose outputs are discarded.
            is_causal = mask is None
            query_start = end - len(key_indices) if is_causal else start
            block_query = grouped_query[:, :, query_start:end]
            block_output = scaled_dot_product_attention(
                block_query, block_key, block_value, attn_mask=mask, is_causal=is_causal, scale=scale
            )
            grouped_output[:, :, start:end] = block_output[:, :, start - query_start :]
        return output

    def _build_blocks(self, device: torch.device, window: int | None) -> list[_Block]:
        """Split the computed tokens into blocks, each of which is one attention call."""
        tree = self._tree
        block_size = BLOCK_TOKENS[device.type]
        subtree_ends = np.empty(tree.token_count, np.int64)
        for path, branch_end in zip(tree.paths, tree.offsets[1:], strict=True):
            subtree_ends[path] = branch_end
        device_subtree_ends = copy_to_device(subtree_ends, device)
        position_ids = copy_to_device(tree.position_ids, device)

        def build_masked_block(start: int, end: int) -> _Block:
            flat_indices = tree.computed_indices[start:end]
            query_indices = copy_to_device(flat_indices[:, None], device)
            is_needed = subtree_ends[: flat_indices[-1] + 1] > flat_indices[0]
            key_indices = copy_to_device(np.flatnonzero(is_needed), device)
            # In depth-first order, a token's descendants are the tokens from it to the end of its subtree.
            mask = (key_indices <= query_indices) & (query_indices < device_subtree_ends[key_indices])
            if window is not None:
                mask &= position_ids[query_indices] - position_ids[key_indices] < window
            return _Block(start, end, key_indices, mask)

        def build_masked_blocks(start: int, end: int) -> list[_Block]:
            boundaries = [*range(start, end, block_size), end]
            return [build_masked_block(block_start, block_end) for block_start, block_end in pairwise(boundaries)]

        blocks: list[_Block] = []
        covered_count = 0
        for path, (start, end) in zip(tree.paths, pairwise(self._query_offsets.tolist()), strict=True):
            is_long_and_unshared = end - start >= max(block_size, MIN_CAUSAL_BLOCK_FRACTION * len(path))
            has_placeholder_queries = len(path) <= end
            if window is None and is_long_and_unshared and has_placeholder_queries:
                blocks.extend(build_masked_blocks(covered_count, start))
                blocks.append(_Block(start, end, copy_to_device(path, device), None))
                covered_count = end
        blocks.extend(build_masked_blocks(covered_count, tree.computed_token_count))
        return blocks

    def _attend_with_flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        layout = self._get_layout(self._build_flash_layout, query.device)
        has_shared_keys = len(layout.key_indices) > len(key)
        if has_shared_keys:
            key = key[layout.key_indices]
            value = value[layout.key_indices]
        # The kernel aligns its causal mask to the last key, which is where a branch's computed tokens are.
        outputs = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            layout.query_offsets,
            layout.key_offsets,
            layout.max_query_count,
            self._max_path_length,
            0.0,  # dropout_p
            True,  # is_causal
            False,  # return_debug_mask
            scale=scale,
        )
        return outputs[0]

    def _build_flash_layout(self, device: torch.device) -> _FlashLayout:
        paths = self._tree.paths
        key_offsets = np.cumsum([0, *map(len, paths)], dtype=np.int32)
        return _FlashLayout(
            key_indices=copy_to_device(np.concatenate(paths), device),
            query_offsets=copy_to_device(self._query_offsets, device),
            key_offsets=copy_to_device(key_offsets, device),
            max_query_count=int(np.diff(self._query_offsets).max()),
        )

"""Sizes batches from the device's free memory, and shrinks them after an out-of-memory error."""

import ctypes
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import psutil
import torch

from shotcaller.engine.batching import Batch

# A CPU's memory is shared with other workers, and exhausting it may kill the process instead of raising an error.
USABLE_MEMORY_FRACTION = {"cpu": 0.25, "cuda": 0.7}

# Parameters of glibc's mallopt.
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class MemoryProfile:
    """The sizes of a model's tensors. Costs are in units of `token_bytes`, the activations of one token."""

    token_bytes: int
    head_size: int
    kv_head_count: int
    layer_kv_cost: float  # One token's key and value in one layer.
    cached_token_cost: float  # One token's keys and values in all layers.
    logits_cost: float  # One position's logits and their softmax.
    attention_pair_cost: float  # One query-key pair, if attention builds the full score matrix.
    mask_pair_cost: float  # One query-key pair, if attention needs only a mask.

    @classmethod
    def from_model(cls, model: Any) -> Self:
        """Estimate the sizes from the config and the dtype of `model`."""
        config = model.config.get_text_config()
        head_count = getattr(config, "num_attention_heads", 1)
        kv_head_count = getattr(config, "num_key_value_heads", None) or head_count
        head_size = getattr(config, "head_dim", None) or config.hidden_size // head_count
        intermediate_size = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        token_bytes = (8 * config.hidden_size + 3 * intermediate_size) * model.dtype.itemsize
        layer_kv_cost = 2 * kv_head_count * head_size * model.dtype.itemsize / token_bytes
        return cls(
            token_bytes=token_bytes,
            head_size=head_size,
            kv_head_count=kv_head_count,
            layer_kv_cost=layer_kv_cost,
            cached_token_cost=layer_kv_cost * config.num_hidden_layers,
            logits_cost=12 * config.vocab_size / token_bytes,
            attention_pair_cost=8 * head_count / token_bytes,
            mask_pair_cost=1 / token_bytes,
        )


class MemoryBudget:
    """The maximum cost of a batch of `model`, in the units of its `profile`."""

    def __init__(self, model: Any, profile: MemoryProfile) -> None:
        devices = {parameter.device for parameter in model.parameters()}
        free_bytes = min(get_free_bytes(device) for device in devices)
        self.max_cost = USABLE_MEMORY_FRACTION[model.device.type] * free_bytes / profile.token_bytes
        self.skipped_count = 0

    def run_batches[B: Batch](
        self,
        rows: Sequence[int],
        pack_batches: Callable[[Sequence[int], float], Iterator[B]],
        process_batch: Callable[[B], object],
    ) -> None:
        """Do the same as `iter_batch_results` for a `process_batch` that returns nothing."""
        for _ in self.iter_batch_results(rows, pack_batches, lambda batch: [process_batch(batch)]):
            pass

    def iter_batch_results[B: Batch, T](
        self,
        rows: Sequence[int],
        pack_batches: Callable[[Sequence[int], float], Iterator[B]],
        process_batch: Callable[[B], Iterable[T]],
    ) -> Iterator[T]:
        """Yield the results of `process_batch` for each batch that `pack_batches` builds from `rows` and `max_cost`.

        After an out-of-memory error, lower `max_cost` and repack the remaining rows, which repeats the results that the
        failed batch had already yielded. A branch that does not fit even alone is counted in `skipped_count`.
        """
        pending_rows = set(rows)
        while pending_rows:
            for batch in pack_batches(sorted(pending_rows), self.max_cost):
                try:
                    yield from process_batch(batch)
                except (RuntimeError, MemoryError) as error:
                    if not _is_out_of_memory(error):
                        raise
                    if len(batch.branches) > 1:
                        self.max_cost = batch.cost / 2
                        break
                    self.skipped_count += 1
                pending_rows.difference_update(batch.rows)


def try_within_memory(operation: Callable[[], object]) -> bool:
    """Call `operation`, and return whether it finished without running out of memory."""
    try:
        operation()
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        return False
    return True


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator has no exception type of its own.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def get_free_bytes(device: torch.device) -> int:
    """Return the memory that new tensors can use on `device`, including what PyTorch has reserved but not allocated."""
    if device.type == "cpu":
        return psutil.virtual_memory().available
    unreserved_bytes, _ = torch.cuda.mem_get_info(device)
    return unreserved_bytes + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def estimate_kv_cache_bytes(model: Any, token_count: int) -> int:
    """Return the size of a KV cache of `model` for `token_count` tokens, capped at a CPU worker's usable memory."""
    profile = MemoryProfile.from_model(model)
    required_bytes = token_count * profile.cached_token_cost * profile.token_bytes
    usable_bytes = USABLE_MEMORY_FRACTION["cpu"] * get_free_bytes(torch.device("cpu"))
    return int(min(required_bytes, usable_bytes))


def retain_freed_memory() -> None:
    """Stop glibc from returning each layer's activations to the system, which costs page faults in the next layer."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TOP_PAD, 2**28)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `array` as a tensor on `device`. On a CPU the tensor shares the memory of a contiguous `array`."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cpu":
        return tensor
    # A copy from pageable memory would first wait for all the work that is queued on the GPU.
    return tensor.pin_memory().to(device, non_blocking=True)

"""The device that a model runs on, and what fits in its memory."""

from dataclasses import dataclass
from typing import Self

import psutil

from shotcaller.errors import ShotcallerError, format_option
from shotcaller.imports import pause_garbage_collection

# The memory that a model needs, as a multiple of its weights. The excess holds activations and vLLM's KV cache.
MEMORY_OVERHEAD_FACTOR = 1.25
# The fraction of the memory left by the weights that an embedding index may use.
INDEX_MEMORY_FRACTION = 0.25
# The fraction of the memory that is assumed to be left however large the weights are.
MIN_FREE_MEMORY_FRACTION = 0.1


@dataclass(frozen=True)
class Hardware:
    """A `device` type, "cpu" or "cuda", and the `memory_bytes` of one machine or one GPU."""

    device: str
    memory_bytes: int

    @classmethod
    def detect(cls, device: str | None = None) -> Self:
        """Describe this machine's `device`, which defaults to its smallest GPU if it has one."""
        if device != "cpu" and (gpu_memory_sizes := _list_gpu_memory_sizes()):
            return cls("cuda", min(gpu_memory_sizes))
        if device == "cuda":
            raise ShotcallerError(
                f"PyTorch sees no GPU: use {format_option('device', 'cpu')}, or install a CUDA build of PyTorch."
            )
        return cls("cpu", psutil.virtual_memory().total)

    def count_required_gpus(self, weight_bytes: int) -> int:
        """Return the number of GPUs for a model of `weight_bytes`.

        The count is a power of two, because vLLM divides the attention heads among the GPUs.
        """
        gpu_count = 1
        while gpu_count * self.memory_bytes < MEMORY_OVERHEAD_FACTOR * weight_bytes:
            gpu_count *= 2
        return gpu_count

    def estimate_index_memory(self, weight_bytes: int, gpu_count: int) -> float:
        """Return the bytes for embeddings on a worker's first device, with `weight_bytes` split over `gpu_count`."""
        free_bytes = self.memory_bytes - weight_bytes / gpu_count
        return INDEX_MEMORY_FRACTION * max(free_bytes, MIN_FREE_MEMORY_FRACTION * self.memory_bytes)


def _list_gpu_memory_sizes() -> list[int]:
    with pause_garbage_collection():
        import torch

    if not torch.cuda.is_available():
        return []
    return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]

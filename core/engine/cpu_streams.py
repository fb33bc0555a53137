"""Runs batches concurrently on a CPU, because cores that share one batch synchronise at every small operation.

A stream is a Python thread that runs whole batches on its own share of PyTorch's threads.
"""

import heapq
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from shotcaller.engine.batching import TreeBatch
from shotcaller.engine.memory import try_within_memory

# More streams would contend for the global interpreter lock.
MAX_STREAMS = 8
# With smaller batches, reading the weights once in every stream costs more than the synchronisation that it saves.
MIN_STREAM_BATCH_TOKENS = 400
# The throughput of fully loaded streams, relative to that of one batch at a time.
STREAM_SPEEDUP = 1.07


def count_streams() -> int:
    """Return the largest number of streams that divides PyTorch's thread count."""
    thread_count = torch.get_num_threads()
    return max(count for count in range(1, MAX_STREAMS + 1) if thread_count % count == 0)


def run_in_streams(
    trees: Sequence[TreeBatch], process_batch: Callable[[TreeBatch], None], stream_count: int
) -> set[int]:
    """Call `process_batch` on `trees` in `stream_count` streams, and return the rows that were completed.

    Trees that run out of memory are left to the caller, as are the last trees if they would leave streams idle.
    """
    trees = trees[: _count_concurrent_trees(trees, stream_count)]
    if not trees:
        return set()
    thread_count = torch.get_num_threads()

    def initialize_stream() -> None:
        torch.get_num_threads()  # A thread's first call initialises its count, which would undo the next line.
        torch.set_num_threads(thread_count // stream_count)
        # That call also changed the default for threads that start later. Restoring it from another thread leaves this
        # thread's count unchanged.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(torch.set_num_threads, thread_count)

    @torch.inference_mode()
    def run_tree(tree: TreeBatch) -> list[int]:
        return tree.rows if try_within_memory(partial(process_batch, tree)) else []

    with ThreadPoolExecutor(stream_count, initializer=initialize_stream) as executor:
        return {row for rows in executor.map(run_tree, trees) for row in rows}


def _count_concurrent_trees(trees: Sequence[TreeBatch], stream_count: int) -> int:
    """Return the number of leading `trees` for which streams save the most time, by simulating their schedule."""
    stream_loads = [0] * stream_count
    savings = [0.0]
    for tree in trees:
        heapq.heapreplace(stream_loads, stream_loads[0] + tree.computed_token_count)
        savings.append(STREAM_SPEEDUP * sum(stream_loads) - stream_count * max(stream_loads))
    return savings.index(max(savings))

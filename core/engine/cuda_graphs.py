"""CUDA graphs for a single short sequence, for which launching the kernels takes longer than running them."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from shotcaller.engine.attention import TreeAttention
from shotcaller.engine.batching import Branch, TreeBatch
from shotcaller.engine.hidden_states import HiddenStateSpec
from shotcaller.engine.memory import copy_to_device
from shotcaller.engine.runner import ForwardBatch, ModelRunner
from shotcaller.prompts.tokenizer import TokenIds

MAX_GRAPH_TOKENS = 256
PADDING_MULTIPLE = 32
# A graph is captured when this many sequences have had its padded length.
MIN_CALLS_BEFORE_CAPTURE = 3

type GraphKey = tuple[int, HiddenStateSpec]


class CudaGraphRunner:
    """Captures and replays the forward pass of `runner`, with one graph for each padded length and hidden state."""

    def __init__(self, runner: ModelRunner, uses_flash: bool) -> None:
        self._runner = runner
        self._uses_flash = uses_flash
        self._device = runner.model.device
        self._call_counts: Counter[GraphKey] = Counter()
        # Each graph's static inputs, and the function that replays it.
        self.graphs: dict[GraphKey, tuple[ForwardBatch, Callable[[], Tensor]]] = {}

    def compute_hidden_states(self, token_ids: TokenIds, spec: HiddenStateSpec) -> Tensor | None:
        """Return the hidden state `spec` of each of `token_ids`, or None if there is no graph for their length.

        The next replay of the same graph overwrites the result.
        """
        padded_length = math.ceil(len(token_ids) / PADDING_MULTIPLE) * PADDING_MULTIPLE
        graph_key = (padded_length, spec)
        self._call_counts[graph_key] += 1
        if padded_length > MAX_GRAPH_TOKENS or self._call_counts[graph_key] < MIN_CALLS_BEFORE_CAPTURE:
            return None
        if graph_key not in self.graphs:
            self.graphs[graph_key] = self._capture_forward(padded_length, spec)
        batch, replay_graph = self.graphs[graph_key]
        # The padding repeats the last token, because tokens left by an earlier sequence might overflow.
        padded_ids = np.pad(token_ids, (0, padded_length - len(token_ids)), "edge")
        batch.token_ids[0] = copy_to_device(padded_ids, self._device)
        return replay_graph()[: len(token_ids)]

    def _capture_forward(self, length: int, spec: HiddenStateSpec) -> tuple[ForwardBatch, Callable[[], Tensor]]:
        tree = TreeBatch()
        tree.add_branch(Branch(np.zeros(length, np.int32), shared_length=0, rows=[]))
        positions = torch.arange(length, device=self._device)
        batch = ForwardBatch(
            token_ids=torch.zeros_like(positions[None]),
            output_indices=positions,
            position_ids=positions[None],
            attention=TreeAttention(tree, self._uses_flash),
        )
        return batch, capture_graph(lambda: self._runner.compute_hidden_states(batch, spec))


def capture_graph(run_forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture `run_forward` as a CUDA graph, and return a function that replays it and returns its output."""
    # A warm-up run on a side stream performs the allocations and copies that a graph cannot contain.
    warmup_stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    warmup_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warmup_stream):
        run_forward()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = run_forward()

    def replay_graph() -> Tensor:
        graph.replay()
        return output

    return replay_graph

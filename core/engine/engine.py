"""The operation behind encoding, order search, label choice and prefill: run many sequences, read a few positions."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from shotcaller.engine.architectures import get_long_rope_threshold, is_llama_family, supports_prefix_cache
from shotcaller.engine.attention import KVCallback, TreeAttention, can_use_flash
from shotcaller.engine.batching import (
    Batch,
    Branch,
    CostModel,
    TreeBatch,
    find_branches,
    pack_padded_batches,
    pack_tree_batches,
)
from shotcaller.engine.cpu_streams import MIN_STREAM_BATCH_TOKENS, count_streams, run_in_streams
from shotcaller.engine.cuda_graphs import CudaGraphRunner
from shotcaller.engine.hidden_states import HiddenStateSpec
from shotcaller.engine.limits import MAX_CACHED_TOKENS, TARGET_BATCH_TOKENS
from shotcaller.engine.llama import LlamaRunner
from shotcaller.engine.memory import MemoryBudget, MemoryProfile, copy_to_device, try_within_memory
from shotcaller.engine.prefix_cache import PrefixCache
from shotcaller.engine.runner import ForwardBatch, ModelRunner
from shotcaller.prompts.tokenizer import TokenIds

# Compilation takes about 30 seconds, and then saves about a fifth of a GPU's time.
SECONDS_BEFORE_COMPILING = 150
# Each batch recomputes the prefix of its first branch, so a batch should be this many times as long as that prefix.
BATCH_TO_PREFIX_RATIO = 16


@dataclass(frozen=True)
class _PreparedBatch:
    """The model's `inputs` for `rows`, and the assignment of its outputs to them.

    `rows[i]` reads the outputs `gather_indices[offsets[i] : offsets[i + 1]]`. An output that several rows read is
    computed once.
    """

    rows: list[int]
    inputs: ForwardBatch
    gather_indices: Tensor
    offsets: Tensor


@dataclass(frozen=True, kw_only=True)
class _Request:
    """One call of the engine, which computes a result of `result_shape` for each of `sequences`."""

    sequences: Sequence[TokenIds]
    output_counts: Sequence[int]  # The number of final positions of each sequence whose outputs are read.
    compute_results: Callable[[_PreparedBatch], Tensor]
    result_shape: tuple[int, ...] = ()
    cost_model: CostModel
    prefix_cache: PrefixCache | None = None
    create_kv_callback: Callable[[Batch], KVCallback] | None = None

    def build_branches(self, rows: Sequence[int]) -> list[Branch]:
        """Return the branches of `rows`, with their output counts and cache slots."""
        branches = find_branches(self.sequences, rows)
        for branch in branches:
            # Rows of equal length in one branch are the same sequence, and share their outputs.
            output_counts_by_length = {len(self.sequences[row]): self.output_counts[row] for row in branch.rows}
            branch.output_count = sum(output_counts_by_length.values())
        if self.prefix_cache:
            first_output_positions = [
                min(len(self.sequences[row]) - self.output_counts[row] for row in branch.rows) for branch in branches
            ]
            self.prefix_cache.assign_slots(branches, first_output_positions)
        return branches


class Engine:
    """Runs the transformers `model`, which it modifies, with 8-bit matrix multiplication if `fp8` is true.

    The result for a sequence that does not fit in memory even alone is NaN.
    """

    def __init__(self, model: Any, *, fp8: bool = False) -> None:
        self.model = model
        self.device = model.device
        self.config = model.config.get_text_config()
        self.runner = LlamaRunner(model, fp8=fp8) if is_llama_family(model.config) else ModelRunner(model)
        self.supports_prefix_cache = supports_prefix_cache(model.config)

        self.memory_profile = MemoryProfile.from_model(model)
        self.memory_budget = MemoryBudget(model, self.memory_profile)
        self.uses_flash = self.runner.supports_tree_attention and can_use_flash(model, self.memory_profile.head_size)
        self.cost_model = CostModel(
            key_cost=self.memory_profile.layer_kv_cost if self.uses_flash else 0,
            pair_cost=self.memory_profile.mask_pair_cost,
        )

        is_on_one_device = len({parameter.device for parameter in model.parameters()}) == 1
        self.graph_runner: CudaGraphRunner | None = None
        if self.uses_flash and is_on_one_device and self.runner.is_stateless:
            self.graph_runner = CudaGraphRunner(self.runner, self.uses_flash)
        self._uses_cpu_streams = self.device.type == "cpu" and self.runner.is_stateless
        self._long_rope_threshold = get_long_rope_threshold(model.config)

        self.computed_tokens = 0
        self.busy_seconds = 0.0
        self._counter_lock = threading.Lock()

    @property
    def max_cached_tokens(self) -> int:
        """The capacity of one prefix cache. Two caches can exist at once and leave half of the budget to a batch."""
        affordable_tokens = self.memory_budget.max_cost / 4 / (1 + self.memory_profile.cached_token_cost)
        return int(min(MAX_CACHED_TOKENS[self.device.type], affordable_tokens))

    @torch.inference_mode()
    def encode(self, sequences: Sequence[TokenIds], spec: HiddenStateSpec) -> Tensor:
        """Return one float32 vector for each of `sequences`: the pooled hidden states that `spec` names."""
        if spec.pooling == "last":
            output_counts = [1] * len(sequences)
        else:
            output_counts = [max(1, len(token_ids) - 1) for token_ids in sequences]
        appends_last_state = spec.pooling == "mean and last"

        if self.graph_runner and len(sequences) == 1:
            graph_states = self.graph_runner.compute_hidden_states(sequences[0], spec)
            if graph_states is not None:
                mean = graph_states[-output_counts[0] :].float().mean(0, keepdim=True)
                return torch.cat([mean, graph_states[-1:].float()], dim=1) if appends_last_state else mean

        def pool_states(batch: _PreparedBatch) -> Tensor:
            states = self.runner.compute_hidden_states(batch.inputs, spec).to(self.device, torch.float32)
            means = embedding_bag(batch.gather_indices, states, batch.offsets, mode="mean")
            if not appends_last_state:
                return means
            # A row ends just before the next row's offset. For the last row, this wraps around to -1.
            last_indices = batch.gather_indices[batch.offsets.roll(-1) - 1]
            return torch.cat([means, states[last_indices]], dim=1)

        vector_size = 2 * self.config.hidden_size if appends_last_state else self.config.hidden_size
        request = _Request(
            sequences=sequences,
            output_counts=output_counts,
            compute_results=pool_states,
            result_shape=(vector_size,),
            cost_model=self.cost_model,
        )
        return self._run_request(request)

    def compute_entropy(self, sequences: Sequence[TokenIds], prefix_cache: PrefixCache | None = None) -> Tensor:
        """Return the entropy of the token after each of `sequences`, in nats over the whole vocabulary.

        Tokens that are in `prefix_cache` are not recomputed.
        """

        def compute_batch_entropy(batch: _PreparedBatch) -> Tensor:
            return compute_logit_entropy(self.runner.compute_logits(batch.inputs))[batch.gather_indices]

        request = _Request(
            sequences=sequences,
            output_counts=[1] * len(sequences),
            compute_results=compute_batch_entropy,
            cost_model=self._logits_cost_model,
            prefix_cache=prefix_cache,
        )
        return self._run_request(request)

    def compute_log_likelihood(
        self,
        prompts: Sequence[TokenIds],
        continuations: Sequence[TokenIds],
        prefix_cache: PrefixCache | None = None,
    ) -> Tensor:
        """Return the log probability of each of `continuations` after the corresponding one of `prompts`.

        Tokens that are in `prefix_cache` are not recomputed.
        """

        def sum_log_probabilities(batch: _PreparedBatch) -> Tensor:
            host_target_ids = np.concatenate([continuations[row] for row in batch.rows], dtype=np.int64)
            target_ids = copy_to_device(host_target_ids, self.device)
            logits = self.runner.compute_logits(batch.inputs).float()
            log_probabilities = logits[batch.gather_indices, target_ids] - logits.logsumexp(-1)[batch.gather_indices]
            target_indices = torch.arange(len(log_probabilities), device=self.device)
            return embedding_bag(target_indices, log_probabilities[:, None], batch.offsets, mode="sum")[:, 0]

        sequences = [
            np.concatenate([prompt, continuation[:-1]])
            for prompt, continuation in zip(prompts, continuations, strict=True)
        ]
        request = _Request(
            sequences=sequences,
            output_counts=[len(continuation) for continuation in continuations],
            compute_results=sum_log_probabilities,
            cost_model=self._logits_cost_model,
            prefix_cache=prefix_cache,
        )
        return self._run_request(request)

    def prefill(self, prompts: Sequence[TokenIds], create_kv_callback: Callable[[Batch], KVCallback]) -> Tensor:
        """Return the float32 logits after each of `prompts`.

        `create_kv_callback` is called for each batch, and its result receives the keys and values of that batch.
        """

        def compute_batch_logits(batch: _PreparedBatch) -> Tensor:
            return self.runner.compute_logits(batch.inputs)[batch.gather_indices].float()

        request = _Request(
            sequences=prompts,
            output_counts=[1] * len(prompts),
            compute_results=compute_batch_logits,
            result_shape=(self.config.vocab_size,),
            cost_model=replace(self._logits_cost_model, key_cost=self.memory_profile.layer_kv_cost),
            create_kv_callback=create_kv_callback,
        )
        return self._run_request(request)

    @torch.inference_mode()
    def build_prefix_cache(
        self, prefixes: Sequence[TokenIds], base_cache: PrefixCache | None = None
    ) -> PrefixCache | None:
        """Compute the KV cache of `prefixes`, up to `max_cached_tokens`, reusing the entries of `base_cache`.

        Return `base_cache` if the model does not support prefix caching or the device runs out of memory.
        """
        capacity = self.max_cached_tokens
        prefixes = [token_ids[:capacity] for token_ids in prefixes if len(token_ids)]
        if not (self.supports_prefix_cache and prefixes and capacity):
            return base_cache
        # The cost is scaled so that the keys which attention gathers take at most half of the budget.
        cost_model = CostModel(key_cost=self.cost_model.key_cost * capacity / (self.memory_budget.max_cost / 2))
        branches = find_branches(prefixes, range(len(prefixes)))
        tree = next(pack_tree_batches(branches, capacity, cost_model))
        if base_cache:
            last_positions = [len(branch.token_ids) - 1 for branch in tree.branches]
            base_cache.assign_slots(tree.branches, last_positions)
            tree = next(pack_tree_batches(tree.branches, np.inf, CostModel()))

        layers = {}

        def store_layer(layer: int, key: Tensor, value: Tensor) -> None:
            layers[layer] = (key.clone(), value.clone())

        # Only the keys and values matter, so the forward pass gets a single output position.
        inputs = self._build_inputs(tree, tree.paths[0][-1:], base_cache, store_layer)
        if not try_within_memory(partial(self.runner.compute_hidden_states, inputs, self.runner.final_state_spec)):
            return base_cache
        return PrefixCache(tree, layers)

    @property
    def _logits_cost_model(self) -> CostModel:
        return replace(self.cost_model, output_cost=self.memory_profile.logits_cost)

    @torch.inference_mode()
    def _run_request(self, request: _Request) -> Tensor:
        start_time = time.perf_counter()
        sequences = request.sequences
        results = torch.full((len(sequences), *request.result_shape), torch.nan, device=self.device)

        # LongRoPE chooses its frequencies by the longest sequence of a batch, so short and long ones must not mix.
        short_rows = [row for row, token_ids in enumerate(sequences) if len(token_ids) <= self._long_rope_threshold]
        long_rows = [row for row, token_ids in enumerate(sequences) if len(token_ids) > self._long_rope_threshold]
        self._run_rows(request, short_rows, results)
        self._run_rows(request, long_rows, results)

        # A masked key still contributes 0 times its value, so an overflow in one sequence corrupts the rest of its
        # batch. Each row with a non-finite result is therefore retried alone, without the cache.
        if len(sequences) > 1 or request.prefix_cache:
            is_non_finite = (~results.isfinite()).view(len(sequences), -1).any(dim=1)
            for row in is_non_finite.nonzero()[:, 0].tolist():
                self._run_rows(replace(request, prefix_cache=None), [row], results)

        self.busy_seconds += time.perf_counter() - start_time
        if self.uses_flash and self.busy_seconds > SECONDS_BEFORE_COMPILING:
            self.runner.compile_layers()
        return results

    def _run_rows(self, request: _Request, rows: list[int], results: Tensor) -> None:
        """Compute the `results` of `rows`, in concurrent CPU streams where that is faster."""
        if not rows:
            return
        budget_fraction = 0.5 if request.prefix_cache else 1
        process_batch = partial(self._process_batch, request, results)

        stream_count = count_streams() if self._uses_cpu_streams else 1
        if stream_count > 1:
            total_cost = budget_fraction * self.memory_budget.max_cost
            trees = _pack_stream_batches(request.build_branches(rows), total_cost, request.cost_model, stream_count)
            completed_rows = run_in_streams(trees, process_batch, stream_count)
            rows = [row for row in rows if row not in completed_rows]

        def pack_batches(pending_rows: Sequence[int], max_cost: float) -> Iterator[Batch]:
            branches = request.build_branches(pending_rows)
            return self._pack_batches(branches, budget_fraction * max_cost, request.cost_model)

        self.memory_budget.run_batches(rows, pack_batches, process_batch)

    def _pack_batches(self, branches: list[Branch], max_cost: float, cost_model: CostModel) -> Iterator[Batch]:
        target_tokens = TARGET_BATCH_TOKENS[self.device.type]
        if self.runner.supports_tree_attention:
            target_tokens = max(target_tokens, _compute_min_batch_tokens(branches))
            return pack_tree_batches(branches, max_cost, cost_model, target_tokens)

        output_cost = max(branch.output_count for branch in branches) * cost_model.output_cost

        def compute_row_cost(length: int) -> float:
            return length + length**2 * self.memory_profile.attention_pair_cost + output_cost

        return pack_padded_batches(branches, min(max_cost, target_tokens), compute_row_cost)

    def _process_batch(self, request: _Request, results: Tensor, batch: Batch) -> None:
        """Write the `results` of `batch`. Nothing here waits for a GPU, so the next batch is packed while it runs."""
        rows = batch.rows
        row_paths = batch.get_row_paths(request.sequences)
        output_paths = [path[-request.output_counts[row] :] for row, path in zip(rows, row_paths, strict=True)]
        output_indices, gather_indices = np.unique(np.concatenate(output_paths), return_inverse=True)
        offsets = np.cumsum([0, *map(len, output_paths[:-1])])
        kv_callback = request.create_kv_callback(batch) if request.create_kv_callback else None
        prepared_batch = _PreparedBatch(
            rows=rows,
            inputs=self._build_inputs(batch, output_indices, request.prefix_cache, kv_callback),
            gather_indices=copy_to_device(gather_indices, self.device),
            offsets=copy_to_device(offsets, self.device),
        )
        results[copy_to_device(np.array(rows), self.device)] = request.compute_results(prepared_batch)

    def _build_inputs(
        self, batch: Batch, output_indices: np.ndarray, prefix_cache: PrefixCache | None, kv_callback: KVCallback | None
    ) -> ForwardBatch:
        """Copy `batch` to the device. `output_indices` are flat indices of `batch`."""
        if isinstance(batch, TreeBatch):
            computed_indices = batch.computed_indices
            # Stacking lets one transfer carry both arrays.
            stacked_ids = np.stack([batch.token_ids[computed_indices], batch.position_ids[computed_indices]])
            token_ids, position_ids = copy_to_device(stacked_ids[:, None], self.device)
            inputs = ForwardBatch(
                token_ids=token_ids,
                output_indices=copy_to_device(computed_indices.searchsorted(output_indices), self.device),
                position_ids=position_ids,
                attention=TreeAttention(batch, self.uses_flash, prefix_cache, kv_callback),
            )
        else:
            padded_ids = np.zeros((len(batch.branches), len(batch.paths[0])), np.int64)
            for padded_row, branch in zip(padded_ids, batch.branches, strict=True):
                padded_row[: len(branch.token_ids)] = branch.token_ids
            inputs = ForwardBatch(copy_to_device(padded_ids, self.device), copy_to_device(output_indices, self.device))
        with self._counter_lock:
            self.computed_tokens += inputs.token_ids.numel()
        return inputs


def compute_logit_entropy(logits: Tensor) -> Tensor:
    """Return the entropy, in nats, of the softmax over the last dimension of `logits`."""
    # Without the clamp, a token of probability 0 would contribute 0 times infinity.
    log_probabilities = logits.float().log_softmax(-1).clamp_(min=-1e4)
    return -log_probabilities.exp().mul_(log_probabilities).sum(-1)


def _pack_stream_batches(
    branches: list[Branch], total_cost: float, cost_model: CostModel, stream_count: int
) -> list[TreeBatch]:
    """Pack about the same number of trees for each stream, or none if they would be too small to be worthwhile."""
    min_batch_tokens = _compute_min_batch_tokens(branches)
    tokens_per_stream = sum(branch.computed_token_count for branch in branches) / stream_count
    batches_per_stream = max(1, round(tokens_per_stream / max(TARGET_BATCH_TOKENS["cpu"], min_batch_tokens)))
    target_tokens = tokens_per_stream / batches_per_stream
    if target_tokens < max(MIN_STREAM_BATCH_TOKENS, min_batch_tokens / 2):
        return []
    max_cost = total_cost / stream_count
    return [tree for tree in pack_tree_batches(branches, max_cost, cost_model, target_tokens) if tree.cost <= max_cost]


def _compute_min_batch_tokens(branches: Sequence[Branch]) -> int:
    """Return the batch size that amortises recomputing the longest uncached shared prefix of `branches`."""
    return BATCH_TO_PREFIX_RATIO * max(branch.shared_length - len(branch.cache_slots) for branch in branches)

"""The rows of the speed benchmark that call the engine and the search directly. Each yields its lines of output."""

import copy
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from context import BenchmarkContext, Implementation, create_implementation
from measurement import Timing, measure_peak_gpu_bytes, measure_peak_resident_bytes
from torch import Tensor
from vllm_worker import ENTROPY_MODES
from workloads import SpanSampler, Workload

from shotcaller.candidates import CandidateFilter
from shotcaller.engine.engine import Engine
from shotcaller.retrievers.gradient_flow import GradientFlow
from shotcaller.retrievers.grads_shard import GradsShard, QueryEmbedding


def measure_prefill(context: BenchmarkContext, workload_name: str, *, fp8: bool = False) -> Iterator[str]:
    """Compare the engine with transformers and vLLM on the workload `workload_name`."""
    workload = context.workloads[workload_name]
    engine = context.create_engine(fp8=True) if fp8 else context.engine
    computed_counts: dict[str, int] = {}

    def run_engine() -> Tensor:
        initial_count = engine.computed_tokens
        if workload.orders_per_query:
            values = engine.compute_entropy(workload.sequences, engine.build_prefix_cache(workload.cached_prefixes))
        else:  # The final state of the last token is the only embedding that every baseline can compute.
            values = engine.encode(workload.sequences, engine.runner.final_state_spec)
        computed_counts["shotcaller"] = engine.computed_tokens - initial_count
        return values.cpu()

    implementations = {"shotcaller": create_implementation(run_engine)}
    implementations |= _create_transformers_baseline(context, workload)
    if context.args.vllm_python and not fp8:
        implementations |= _create_vllm_baselines(context, workload, computed_counts)
    if context.uses_gpu:
        run_engine()  # The first run compiles the layers.
    timings = context.time_implementations(implementations)
    engine_timing = timings.pop("shotcaller")

    yield from _describe_workload(workload)
    yield "computed: " + ", ".join(f"{name} {count:,}" for name, count in computed_counts.items())
    operation_rate = _count_operations_per_token(engine) * computed_counts["shotcaller"] / engine_timing.seconds
    yield f"shotcaller: {engine_timing.seconds:.2f} s, {operation_rate / context.matmul_rate:.0%} of the matmul rate"
    for name, timing in timings.items():
        error = float((engine_timing.result - timing.result).norm() / timing.result.norm())
        is_approximate = fp8 or name.endswith("top-20")
        context.check_condition(is_approximate or error < context.tolerance, f"{workload_name} differs from {name}")
        speedup = timing.seconds / engine_timing.seconds
        description = f"{name}: {timing.seconds:.2f} s, {speedup:.2f}x; relative error {error:.1e}"
        if workload.orders_per_query:
            agreement = _compute_order_agreement(engine_timing.result, timing.result, workload.orders_per_query)
            description += f", {agreement:.0%} the same best orders"
        yield description


def _create_transformers_baseline(context: BenchmarkContext, workload: Workload) -> dict[str, Implementation]:
    baseline = context.transformers
    batch_size = baseline.find_best_batch_size(workload.sequences)
    function = baseline.compute_entropy if workload.orders_per_query else baseline.encode
    return {f"transformers, batches of {batch_size}": create_implementation(function, workload.sequences, batch_size)}


def _create_vllm_baselines(
    context: BenchmarkContext, workload: Workload, computed_counts: dict[str, int]
) -> dict[str, Implementation]:
    """Return an implementation for each mode of vLLM. They record their token count in `computed_counts`."""

    def run_vllm(mode: str) -> Timing[Tensor]:
        send_request = context.get_vllm_client("pooling" if mode == "encode" else "generate")
        response = send_request(mode, workload.sequences)
        computed_counts["vLLM"] = response.computed_token_count
        return Timing(response.seconds, response.values)

    modes = list(ENTROPY_MODES) if workload.orders_per_query else ["encode"]
    return {f"vLLM, {mode}": partial(run_vllm, mode) for mode in modes}


def _describe_workload(workload: Workload) -> Iterator[str]:
    if workload.orders_per_query:
        yield f"{len(workload.sequences):,} sequences, {workload.orders_per_query} of the 360 orders a query"
    else:
        yield f"{len(workload.sequences):,} sequences"
    submitted_count = workload.submitted_token_count
    distinct_count = workload.distinct_token_count
    max_speedup = submitted_count / distinct_count
    yield f"{submitted_count:,} tokens, {distinct_count:,} distinct: a ceiling of {max_speedup:.2f}x"


def _count_operations_per_token(engine: Engine) -> int:
    """Count the linear layers' operations. In the last layer, only the first projection runs on every token."""
    *layers, last_layer = engine.runner.layers
    weight_count = sum(projection.weight.numel() for layer in layers for projection in layer.children())
    return 2 * (weight_count + last_layer.qkv_projection.weight.numel())


def _compute_order_agreement(entropies: Tensor, baseline_entropies: Tensor, orders_per_query: int) -> float:
    best_orders = entropies.view(-1, orders_per_query).argmin(dim=1)
    baseline_best_orders = baseline_entropies.view(-1, orders_per_query).argmin(dim=1)
    return float((best_orders == baseline_best_orders).float().mean())


def measure_top_k(context: BenchmarkContext) -> Iterator[str]:
    """Time the GradS search on random vectors, with and without its float16 prefilter."""
    context.release_memory()
    query_count = 1024
    row_count = 10**6 if context.uses_gpu else 2**12
    width = context.checkpoint.hidden_size
    draw_normal = partial(torch.randn, device=context.model.device)
    flow = GradientFlow(*draw_normal(2, width, width) / width**0.5, is_signed=True)
    vectors = draw_normal(row_count, width)
    shard = GradsShard(flow, vectors, np.arange(row_count), vectors.new_zeros(width), uses_fp16_prefilter=True)
    float32_shard = copy.copy(shard)
    float32_shard.fp16_vectors = None
    query_vectors = draw_normal(query_count, width).cpu().numpy()
    queries = [QueryEmbedding(vector, None, CandidateFilter(None, np.arange(0))) for vector in query_vectors]

    prefiltered, exact = context.time_implementations(
        {
            "prefiltered": create_implementation(shard.search, queries, slice(None), 3),
            "exact": create_implementation(float32_shard.search, queries, slice(None), 3),
        }
    ).values()

    pairs = zip(prefiltered.result, exact.result, strict=True)
    same_count = sum(list(candidates) == list(exact_candidates) for candidates, exact_candidates in pairs)
    # A few scores may be equal to within float32's rounding.
    context.check_condition(same_count > query_count - 4, "the prefiltered top-k differs")
    min_seconds = 4 * query_count * row_count * width / context.matmul_rate
    yield (
        f"{query_count:,} queries, {row_count:,} rows: {1e3 * prefiltered.seconds:.1f} ms, "
        f"against {1e3 * min_seconds:.1f} ms at the matmul rate"
    )
    yield f"in float32 alone: {1e3 * exact.seconds:.1f} ms; {same_count:,} the same selections"


def measure_peak_memory(context: BenchmarkContext) -> Iterator[str]:
    """Check that the engine stays within a small memory budget on its most demanding inputs."""
    context.release_memory()
    budget_bytes = 2**32 if context.uses_gpu else 2**29
    engine = context.create_engine()
    engine.memory_budget.max_cost = budget_bytes / engine.memory_profile.token_bytes
    sampler = SpanSampler(context.corpus_ids, 0)
    (prefix,) = sampler.sample_spans(1, 4000, 0)
    query_count = 600 if context.uses_gpu else 60
    long_prompts = [np.concatenate([prefix, query]) for query in sampler.sample_spans(query_count, 20)]
    short_prompts = sampler.sample_spans(2000, 3, 0)

    def score_long_prompts() -> Tensor:
        return engine.compute_entropy(long_prompts, engine.build_prefix_cache([prefix]))

    cases = {
        f"{query_count} queries after 4,000 tokens": score_long_prompts,
        "2,000 prompts of 3 tokens": partial(engine.compute_entropy, short_prompts),
    }
    measure_peak_bytes = measure_peak_gpu_bytes if context.uses_gpu else measure_peak_resident_bytes
    for name, run_case in cases.items():
        peak_bytes = measure_peak_bytes(run_case)
        context.check_condition(peak_bytes <= budget_bytes, f"{name} exceeded the budget")
        yield f"{name}: {peak_bytes / budget_bytes:.0%} of a budget of {budget_bytes / 2**20:,.0f} MiB"

"""The rows of the speed benchmark that start from text, as a user does. Each yields its lines of output."""

import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import public_data
import synthetic
import torch
from context import BenchmarkContext, create_implementation
from measurement import SHOTCALLER, Timing, run_shotcaller, time_call

from shotcaller import Selector
from shotcaller.embeddings.encoders import EncoderSet
from shotcaller.generators.base import SamplingParams
from shotcaller.generators.native import NativeGenerator


def measure_label_choice(context: BenchmarkContext) -> Iterator[str]:
    """Compare --labels with scoring each prompt-label pair in transformers."""
    selector, prompt_ids = _select_prompts(context, "banking77", 8, labels=True)
    label_set = selector._pipeline.config.labels
    labels = label_set.labels_by_group[None]
    prompts = [np.array(token_ids, np.int32) for token_ids in prompt_ids]
    pair_prompts = [prompt for prompt in prompts for _ in labels]
    pair_continuations = [label_set.continuation_ids[label] for _ in prompts for label in labels]
    pair_sequences = [np.concatenate(pair) for pair in zip(pair_prompts, pair_continuations, strict=True)]
    batch_size = context.transformers.find_best_batch_size(pair_sequences)

    run_engine = create_implementation(label_set.choose_labels, context.engine, prompts, [None] * len(prompts))
    run_baseline = create_implementation(
        context.transformers.compute_log_likelihood, pair_prompts, pair_continuations, batch_size
    )
    initial_count = context.engine.computed_tokens
    run_engine()
    computed_count = context.engine.computed_tokens - initial_count
    engine, baseline = context.time_implementations({"engine": run_engine, "baseline": run_baseline}).values()

    expected_scores, expected_indices = baseline.result.view(len(prompts), -1).max(dim=1)
    chosen_labels, probabilities = zip(*engine.result, strict=True)
    same_count = sum(labels[index] == label for index, label in zip(expected_indices, chosen_labels, strict=True))
    error = float((expected_scores - torch.tensor(probabilities).log()).norm() / expected_scores.norm())
    context.check_condition(error < context.tolerance, "the labels' likelihoods differ")
    submitted_count = sum(len(sequence) - 1 for sequence in pair_sequences)
    yield f"{len(prompts)} queries, {len(labels)} labels: {submitted_count:,} tokens, {computed_count:,} computed"
    yield f"shotcaller: {engine.seconds:.2f} s"
    yield f"transformers: {_format_speedup(engine, baseline)}; relative error {error:.1e}, {same_count} the same labels"


def measure_generation(context: BenchmarkContext) -> Iterator[str]:
    """Compare the native generator with transformers' `generate`, on short and on long outputs."""
    yield _compare_generation(context, "banking77", 64)
    yield _compare_generation(context, "gsm8k", 16, task="gsm8k", max_new_tokens=128)


def _compare_generation(context: BenchmarkContext, preset: str, query_count: int, **settings: Any) -> str:
    selector, prompts = _select_prompts(context, preset, query_count, **settings)
    config = selector._pipeline.config
    params = SamplingParams.from_config(config, selector._runtime)
    generator = NativeGenerator(config.checkpoint, context.create_engine())
    options = {
        "max_new_tokens": config.max_new_tokens,
        "eos_token_id": generator.eos_token_ids,
        "stop_strings": config.stops,
        "tokenizer": generator.tokenizer._pretrained,
    }
    baselines = {
        batch_size: create_implementation(context.transformers.generate, prompts, batch_size, **options)
        for batch_size in (query_count // 4, query_count)
    }
    batch_size = min(baselines, key=lambda batch_size: baselines[batch_size]().seconds)
    run_engine = create_implementation(generator.complete_prompts, prompts, params)
    engine, baseline = context.time_implementations({"engine": run_engine, "baseline": baselines[batch_size]}).values()

    outputs = [completion.output for completion in engine.result]
    expected_outputs = [generator._build_completion(token_ids, params).output for token_ids in baseline.result]
    same_count = sum(output == expected for output, expected in zip(outputs, expected_outputs, strict=True))
    if context.checkpoint.dtype == "float32":
        context.check_condition(same_count == query_count, f"the outputs for {preset} differ")
    output_token_count = sum(completion.output_token_count for completion in engine.result)
    return (
        f"{preset}, {sum(map(len, prompts)):,} tokens in, {output_token_count:,} out: "
        f"shotcaller {engine.seconds:.2f} s; `generate` in batches of {batch_size} "
        f"{_format_speedup(engine, baseline)}; {same_count} of {query_count} the same"
    )


def measure_fp8_agreement(context: BenchmarkContext) -> Iterator[str]:
    """Count the selections that --fp8 changes. The result is meaningless with random weights."""
    pool, queries = _sample_splits(context, "banking77", 200, 100)

    def select_and_encode(*, fp8: bool) -> tuple[list[Any], np.ndarray]:
        selector = _create_selector(context, pool, fp8=fp8)
        demo_ids = [selection.demo_ids for selection in selector.select(queries)]
        pipeline = selector._pipeline
        encoder = EncoderSet(pipeline.config, pipeline.runtime).get_encoder("grads")
        return demo_ids, encoder.encode_examples(pipeline.pool[:30])

    exact_ids, exact_embeddings = select_and_encode(fp8=False)
    fp8_ids, fp8_embeddings = select_and_encode(fp8=True)
    error = np.linalg.norm(fp8_embeddings - exact_embeddings) / np.linalg.norm(exact_embeddings)
    pairs = list(zip(exact_ids, fp8_ids, strict=True))
    yield f"relative error of the embeddings: {error:.1e}"
    yield f"of {len(pairs)} queries, {sum(exact != fp8 for exact, fp8 in pairs)} get other demonstrations or orders"
    yield f"and {sum(set(exact) != set(fp8) for exact, fp8 in pairs)} get other demonstrations"


def measure_single_query(context: BenchmarkContext) -> Iterator[str]:
    """Measure the latency of `Selector.select` with one query."""
    context.release_memory()
    pool_size = 7496 if context.uses_gpu else 200
    selector = _create_selector(context, synthetic.write_rows(context.temporary_directory / "pool.csv", pool_size, 0))
    queries = [" ".join(words) for words in np.random.default_rng(0).choice(synthetic.WORDS, (40, 66))]
    token_count = statistics.median(map(len, context.checkpoint.load_tokenizer().encode_texts(queries)))
    durations = [time_call(selector.select, [query]).seconds for query in queries]
    median_seconds = statistics.median(durations[10:])  # The first calls are the warm-up.
    yield f"`Selector.select`, {token_count:.0f} tokens, a pool of {pool_size:,}: {1e3 * median_seconds:.1f} ms"


def measure_commands(context: BenchmarkContext) -> Iterator[str]:
    """Time three short commands as whole processes."""
    context.release_memory()
    directory = context.temporary_directory
    pool, queries = public_data.write_splits(context.args.data, "banking77", 1000, 20, directory)
    pool_flags = ["--pool", pool, "--index", directory / "index", "--model", context.checkpoint.name]
    run_shotcaller("index", *pool_flags)

    def run_command(expected_code: int, *arguments: Any) -> None:
        exit_code = subprocess.run([SHOTCALLER, *arguments], capture_output=True).returncode
        context.check_condition(exit_code == expected_code, f"`{arguments[0]}` exited with {exit_code}")

    def run_job(expected_code: int, *extra_flags: str) -> None:
        output_directory = tempfile.mkdtemp(dir=directory)
        run_command(expected_code, "run", *pool_flags, "--queries", queries, "--out", output_directory, *extra_flags)

    implementations = {
        "`--help`": create_implementation(run_command, 0, "--help"),
        "rejecting an invalid flag": create_implementation(run_job, 2, "--shots", "-1"),
        "20 queries with an existing index": create_implementation(run_job, 0),
    }
    for name, timing in context.time_implementations(implementations).items():
        yield f"{name}: {timing.seconds:.2f} s"


def _format_speedup(engine: Timing[Any], baseline: Timing[Any]) -> str:
    return f"{baseline.seconds:.2f} s, {baseline.seconds / engine.seconds:.2f}x"


def _sample_splits(
    context: BenchmarkContext, preset: str, pool_size: int, query_count: int, *, has_preset_columns: bool = False
) -> tuple[list[Any], list[Any]]:
    sample_split = public_data.sample_records if has_preset_columns else public_data.sample_plain_records
    pool = sample_split(context.args.data, preset, "train", pool_size)
    queries = sample_split(context.args.data, preset, "test", query_count)
    return pool, queries


def _create_selector(context: BenchmarkContext, pool: Any, **settings: Any) -> Selector:
    checkpoint = context.checkpoint
    index = context.temporary_directory / "index"
    return Selector(pool, model=checkpoint.name, dtype=checkpoint.dtype, index=index, **settings)


def _select_prompts(
    context: BenchmarkContext, preset: str, query_count: int, **settings: Any
) -> tuple[Selector, list[list[int]]]:
    """Return a bm25 selector for `preset`, and the token ids of its prompts for `query_count` queries."""
    context.release_memory()
    pool, queries = _sample_splits(context, preset, 2000, query_count, has_preset_columns="task" in settings)
    selector = _create_selector(context, pool, select="bm25", **settings)
    return selector, [selection.token_ids for selection in selector.select(queries)]

"""Runs vLLM, with its prefix cache on, for baselines.py. Requests on stdin and responses on stdout are JSON lines."""

import json
import os
import sys
import time
from typing import Any

import numpy as np

from shotcaller.actors.vllm import CPU_ENVIRONMENT, ENVIRONMENT

# The sampling parameters of each way to compute an entropy. Flat logprobs avoid an object and a text for each token.
ENTROPY_MODES = {
    "exact": {"logprobs": -1},
    "exact, flat": {"logprobs": -1, "flat_logprobs": True, "detokenize": False},
    "top-20": {"logprobs": 20, "flat_logprobs": True, "detokenize": False},
}
# Each exact result holds the whole vocabulary in Python objects.
EXACT_BATCH_SIZE = 128


def load_llm(model: str, dtype: str, device: str, runner: str) -> Any:
    """Start vLLM's `runner`, "pooling" or "generate", for `model` in `dtype` on `device`."""
    os.environ.update(ENVIRONMENT, VLLM_LOGGING_LEVEL="ERROR")
    if device == "cpu":
        os.environ.update(CPU_ENVIRONMENT)
    import vllm
    from vllm.config import PoolerConfig

    options: dict[str, Any]
    if device == "cpu":
        # This is the smallest block size, which shares the most tokens.
        options = {"enforce_eager": True, "kv_cache_memory_bytes": 2**31, "block_size": 32}
    else:
        # The GPU is shared with the other implementations.
        options = {"gpu_memory_utilization": 0.35}
    if runner == "pooling":
        options.update(convert="embed", pooler_config=PoolerConfig(use_activation=False))
    return vllm.LLM(
        model,
        runner=runner,
        dtype=dtype,
        max_model_len=2048,
        max_logprobs=-1,
        enable_prefix_caching=True,
        distributed_executor_backend="uni",
        **options,
    )


def compute_entropies(llm: Any, prompts: list[dict[str, Any]], mode: str) -> tuple[list[Any], list[float]]:
    """Return the output of `llm` for each of `prompts`, and the entropy of its next token as `mode` computes it."""
    import vllm

    params = vllm.SamplingParams(max_tokens=1, temperature=0, **ENTROPY_MODES[mode])
    batch_size = EXACT_BATCH_SIZE if mode.startswith("exact") else len(prompts)
    outputs = []
    entropies = []
    for start in range(0, len(prompts), batch_size):
        for output in llm.generate(prompts[start : start + batch_size], params, use_tqdm=False):
            completion = output.outputs.pop()  # Removing it frees its logprobs.
            entropies.append(_compute_entropy(completion.logprobs))
            outputs.append(output)
    return outputs, entropies


def _compute_entropy(logprobs: Any) -> float:
    if isinstance(logprobs, list):
        log_probabilities = np.array([entry.logprob for entry in logprobs[0].values()])
    else:
        log_probabilities = np.array(logprobs.logprobs[1:])  # The first entry repeats the sampled token.
    return float(-(np.exp(log_probabilities) * log_probabilities).sum())


def main(model: str, dtype: str, device: str, runner: str) -> None:
    """Answer requests until stdin closes."""
    # vLLM logs to stdout, so responses use a duplicate of that descriptor and the original goes to stderr.
    response_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    llm = load_llm(model, dtype, device, runner)
    for request in sys.stdin:
        mode, sequences = json.loads(request)
        llm.reset_prefix_cache()
        start_time = time.perf_counter()
        # In sorted order, no prefix is evicted from the cache before its last use.
        sorted_rows = sorted(range(len(sequences)), key=sequences.__getitem__)
        prompts = [{"prompt_token_ids": sequences[row]} for row in sorted_rows]
        if mode == "encode":
            outputs = llm.embed(prompts, use_tqdm=False)
            sorted_values = [output.outputs.embedding for output in outputs]
        else:
            outputs, sorted_values = compute_entropies(llm, prompts, mode)
        seconds = time.perf_counter() - start_time
        values = [sorted_values[index] for index in np.argsort(sorted_rows)]
        computed_token_count = sum(len(output.prompt_token_ids) - (output.num_cached_tokens or 0) for output in outputs)
        print(json.dumps([seconds, values, computed_token_count]), file=response_file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

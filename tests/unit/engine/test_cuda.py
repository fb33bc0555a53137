"""The CUDA code paths. The first test emulates the kernels on a CPU, and the others need a GPU."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from support import models
from support.data import make_token_tree
from support.equivalence import ReferenceOutputs, assert_engine_matches
from torch.nn.functional import scaled_dot_product_attention

from shotcaller.engine.checkpoint import Checkpoint
from shotcaller.engine.engine import Engine
from shotcaller.engine.hidden_states import HiddenStateSpec

SPEC = HiddenStateSpec("attention", 2, "mean")


def emulate_flash_kernel(query, key, value, query_offsets, key_offsets, max_query_count, max_key_count, *_, scale):
    assert max_query_count == query_offsets.diff().max()
    assert max_key_count == key_offsets.diff().max()
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    outputs = []
    for query_range, key_range in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        queries = query[slice(*query_range)]
        keys = key[slice(*key_range)]
        values = value[slice(*key_range)]
        mask = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
        heads_first = [tensor.transpose(0, 1) for tensor in (queries, keys, values)]
        output = scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return [torch.cat(outputs)]


def encode_individually(engine, sequences):
    """Encode one sequence a call, which uses CUDA graphs where they are available."""
    return torch.cat([engine.encode([token_ids], SPEC) for token_ids in sequences])


@pytest.mark.parametrize("architecture", ["llama", "mistral-window"])
def test_the_flash_layout_satisfies_the_kernel_contract(architecture, monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", emulate_flash_kernel)
    monkeypatch.setattr("shotcaller.engine.engine.can_use_flash", lambda *_: True)
    monkeypatch.setattr("shotcaller.engine.cuda_graphs.capture_graph", lambda run_forward: run_forward)
    sequences = make_token_tree(4)
    reference = ReferenceOutputs(models.build_random_model(architecture), sequences)

    assert assert_engine_matches(reference, max_cost=200).uses_flash
    engine = assert_engine_matches(reference)
    torch.testing.assert_close(
        encode_individually(engine, sequences), engine.encode(sequences, SPEC), rtol=0, atol=1e-4
    )
    assert len(engine.graph_runner.graphs) > 1


@models.requires_gpu
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral-window", "gpt2", "mpt"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 0.05), (torch.bfloat16, 0.3)])
def test_cuda_matches_the_cpu(architecture, dtype, tolerance):
    def assert_close(actual, expected):
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=tolerance)

    sequences = make_token_tree(5, count=200)
    cpu_entropies = Engine(models.build_random_model(architecture)).compute_entropy(sequences)
    engine = Engine(models.build_random_model(architecture).to("cuda", dtype))
    assert_close(engine.compute_entropy(sequences), cpu_entropies)

    engine.runner.compile_layers()
    assert_close(engine.compute_entropy(sequences, engine.build_prefix_cache(sequences[::9])), cpu_entropies)
    # The flash kernel has a separate code path for a single new token.
    assert_close(engine.compute_entropy(sequences[:20], engine.build_prefix_cache(sequences[:20])), cpu_entropies[:20])
    assert_close(encode_individually(engine, sequences[:30]), engine.encode(sequences[:30], SPEC))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs, named in SHOTCALLER_TEST_GPU")
def test_a_model_on_two_cuda_devices_matches_the_cpu(tmp_path):
    model = models.build_random_model("llama", num_hidden_layers=8)
    checkpoint = replace(Checkpoint.inspect(models.save_model(model, tmp_path), "cuda"), gpu_count=2)
    cuda_engine = Engine(checkpoint.load_model())
    cpu_engine = Engine(model)
    sequences = make_token_tree(5, count=200)
    spec = HiddenStateSpec("attention", 7, "mean")

    assert len({parameter.device for parameter in cuda_engine.model.parameters()}) == 2
    cuda_entropies = cuda_engine.compute_entropy(sequences).cpu()
    torch.testing.assert_close(cuda_entropies, cpu_engine.compute_entropy(sequences), rtol=0, atol=1e-2)
    cuda_embeddings = cuda_engine.encode(sequences, spec).cpu()
    torch.testing.assert_close(cuda_embeddings, cpu_engine.encode(sequences, spec), rtol=0, atol=1e-2)

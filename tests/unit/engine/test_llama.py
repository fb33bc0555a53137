"""Compilation and 8-bit matrix multiplication of the Llama family."""

import pytest
import torch
from support import models
from support.data import make_token_tree

from shotcaller.engine import llama
from shotcaller.engine.engine import SECONDS_BEFORE_COMPILING, Engine
from shotcaller.engine.hidden_states import HiddenStateSpec


@pytest.fixture
def compile_small_batches(monkeypatch):
    monkeypatch.setattr(llama, "MIN_COMPILED_TOKENS", 2)
    yield
    torch.compiler.reset()


def test_each_half_of_a_layer_compiles_once_for_all_layers_and_sizes(compile_small_batches):
    engine = Engine(models.build_random_model("qwen3", randomize_norms=True))
    batches = [make_token_tree(seed) for seed in range(3)]
    expected = torch.cat([engine.compute_entropy(sequences) for sequences in batches])
    graphs = []

    def record_graph(graph, _example_inputs):
        graphs.append(graph)
        return graph.forward

    engine.runner.compile_layers(backend=record_graph, fullgraph=True)
    entropies = torch.cat([engine.compute_entropy(sequences) for sequences in batches])

    torch.testing.assert_close(entropies, expected, rtol=0, atol=1e-4)
    assert len(graphs) == 2


def test_a_missing_compiler_falls_back_to_eager_execution(compile_small_batches):
    def fail_compilation(*_):
        raise RuntimeError("no C compiler")

    engine = Engine(models.build_random_model("llama"))
    sequences = make_token_tree(0)
    expected = engine.compute_entropy(sequences)

    engine.runner.compile_layers(backend=fail_compilation)

    assert engine.compute_entropy(sequences).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("uses_flash", "busy_seconds", "expected_count"),
    [(True, 0, 0), (False, 1e6, 0), (True, SECONDS_BEFORE_COMPILING, 1)],
)
def test_only_a_long_job_on_a_gpu_compiles(uses_flash, busy_seconds, expected_count, monkeypatch):
    engine = Engine(models.build_random_model("mpt"))
    engine.uses_flash = uses_flash
    engine.busy_seconds = busy_seconds
    compile_calls = []
    monkeypatch.setattr(engine.runner, "compile_layers", lambda: compile_calls.append(True))

    engine.compute_entropy(make_token_tree(0))

    assert len(compile_calls) == expected_count


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=models.requires_gpu)])
def test_fp8_is_close_to_bfloat16_but_not_equal(device):
    def encode_sequences(*, fp8):
        model = models.build_random_model("qwen2", randomize_norms=True, initializer_range=0.05)
        engine = Engine(model.to(device, torch.bfloat16), fp8=fp8)
        return engine.encode(make_token_tree(0), HiddenStateSpec("attention", 2, "mean"))

    expected = encode_sequences(fp8=False)
    relative_error = (encode_sequences(fp8=True) - expected).norm() / expected.norm()
    assert 0.005 < relative_error < 0.1

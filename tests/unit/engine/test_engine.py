"""The engine's results equal those of an unoptimised forward pass."""

import copy
import math

import accelerate
import numpy as np
import pytest
import torch
from support import models
from support.data import make_token_tree
from support.equivalence import ReferenceOutputs, assert_engine_matches

from shotcaller.engine import attention
from shotcaller.engine.engine import Engine, compute_logit_entropy
from shotcaller.engine.hidden_states import HiddenStateSpec


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mpt"])
def test_each_forward_path_matches_the_reference(architecture, monkeypatch):
    """These cover the Llama runner, and the generic runner on trees and on padded rows."""
    monkeypatch.setitem(attention.BLOCK_TOKENS, "cpu", 16)
    model = models.build_random_model(architecture, randomize_norms=True)
    assert_engine_matches(ReferenceOutputs(model, make_token_tree(3)), max_cost=90)


def test_tree_attention_works_through_device_dispatch_hooks():
    """The model has the hooks that distribute it over several GPUs, but every layer is on the CPU."""
    model = models.build_random_model("llama")
    module_names = ["lm_head", *(f"model.{name}" for name, _ in model.model.named_children())]
    device_map = dict.fromkeys(module_names, "cpu")
    dispatched_engine = Engine(accelerate.dispatch_model(copy.deepcopy(model), device_map, force_hooks=True))
    engine = Engine(model)
    sequences = make_token_tree(7)
    spec = HiddenStateSpec("attention", 2, "mean")

    torch.testing.assert_close(dispatched_engine.compute_entropy(sequences), engine.compute_entropy(sequences))
    torch.testing.assert_close(dispatched_engine.encode(sequences, spec), engine.encode(sequences, spec))


@pytest.mark.parametrize("architecture", ["llama", "gpt_neo"])
def test_logits_are_computed_only_at_output_positions(architecture):
    vocab_size = 128_000
    engine = Engine(models.build_random_model(architecture, vocab_size=vocab_size))
    head = engine.runner.head if architecture == "llama" else engine.model.lm_head
    logit_counts = []
    head.register_forward_hook(lambda _module, _inputs, logits: logit_counts.append(logits.numel()))

    engine.compute_entropy(list(np.random.default_rng(0).integers(0, vocab_size, (8, 500), dtype=np.int32)))

    assert sum(logit_counts) == 8 * vocab_size


def test_entropy_is_finite_with_a_token_of_probability_zero():
    logits = torch.tensor([0.0] * 1000 + [-math.inf])
    assert float(compute_logit_entropy(logits)) == pytest.approx(math.log(1000))


def test_the_stored_form_of_a_hidden_state_spec_is_stable():
    assert HiddenStateSpec("attention", 2, "mean").to_dict() == {"place": "attention", "layer": 2, "pooling": "mean"}

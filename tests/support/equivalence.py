"""Compares every operation of the engine with an unoptimised transformers forward pass."""

import copy
from collections import defaultdict

import pytest
import torch
from support import models

from shotcaller.engine.engine import Engine
from shotcaller.engine.hidden_states import HiddenStateSpec
from shotcaller.engine.layers import get_attention_module


class ReferenceOutputs:
    """What the transformers `model` computes for each of `sequences` alone."""

    def __init__(self, model, sequences):
        self.model = model
        self.sequences = sequences
        self.embeddings = defaultdict(list)
        self.entropies = []
        for token_ids in sequences:
            embeddings, logits = _run_reference_forward(model, token_ids)
            for spec, embedding in embeddings.items():
                self.embeddings[spec].append(embedding)
            self.entropies.append(float(torch.distributions.Categorical(logits=logits.double()).entropy()))

        splits = [(token_ids, len(token_ids) * 2 // 3) for token_ids in sequences if len(token_ids) > 1]
        self.prompts = [token_ids[:prompt_length] for token_ids, prompt_length in splits]
        self.continuations = [token_ids[prompt_length:] for token_ids, prompt_length in splits]
        self.log_likelihoods = [
            models.compute_reference_log_likelihood(model, prompt, continuation)
            for prompt, continuation in zip(self.prompts, self.continuations, strict=True)
        ]


def assert_engine_matches(reference, max_cost=None):
    """Check an engine with the memory budget `max_cost` against `reference`, and return the engine."""
    # The copy has its own modules, which the engine modifies, but shares the weights.
    shared_parameters = {id(parameter): parameter for parameter in reference.model.parameters()}
    engine = Engine(copy.deepcopy(reference.model, memo=shared_parameters))
    if max_cost:
        engine.memory_budget.max_cost = max_cost
    sequences = reference.sequences

    for spec, embeddings in reference.embeddings.items():
        expected = torch.stack(embeddings)
        tolerance = 5e-5 * float(expected.abs().max())
        torch.testing.assert_close(engine.encode(sequences, spec), expected, rtol=0, atol=tolerance)

    assert engine.compute_entropy(sequences).tolist() == pytest.approx(reference.entropies, abs=5e-4)
    base_cache = engine.build_prefix_cache(sequences[::3])
    assert engine.compute_entropy(sequences, base_cache).tolist() == pytest.approx(reference.entropies, abs=5e-4)

    prefix_cache = engine.build_prefix_cache(sequences[1::2], base_cache)
    log_likelihoods = engine.compute_log_likelihood(reference.prompts, reference.continuations, prefix_cache)
    assert log_likelihoods.tolist() == pytest.approx(reference.log_likelihoods, abs=2e-3)
    return engine


def _run_reference_forward(model, token_ids):
    """Return three embeddings of `token_ids` by their spec, and the logits of the next token."""
    last_layer = model.config.num_hidden_layers - 1
    attention_inputs = []

    def capture_input(_module, args, kwargs):
        attention_inputs.append(args[0] if args else kwargs["hidden_states"])

    with get_attention_module(model, last_layer).register_forward_pre_hook(capture_input, with_kwargs=True):
        output = model(torch.tensor(token_ids).long()[None], output_hidden_states=True, logits_to_keep=1)
    hidden_states = output.hidden_states
    first_pooled_position = min(1, len(token_ids) - 1)
    embeddings = {
        HiddenStateSpec("output", last_layer, "last"): hidden_states[-1][0, -1],
        HiddenStateSpec("output", 0, "mean"): hidden_states[1][0, first_pooled_position:].mean(0),
        HiddenStateSpec("attention", last_layer, "mean"): attention_inputs[0][0, first_pooled_position:].mean(0),
    }
    return embeddings, output.logits[0, -1]

"""The studies' estimates and summaries, against exact values."""

from itertools import permutations

import numpy as np
import pytest
import torch
from support import models

from shotcaller.retrievers.gradient_flow import GradientFlow
from shotcaller.studies import masks
from shotcaller.studies.clusters import summarize_permutations
from shotcaller.studies.importance import average_chunks
from shotcaller.studies.jacobians import estimate_layer_norms, estimate_token_norms
from shotcaller.studies.theory import compute_linear_attention_flow


def test_estimated_jacobian_norms_are_close_to_exact_norms():
    model = models.build_random_model("llama")
    inputs = model.get_input_embeddings()(torch.arange(3, 11))

    def compute_last_states(batch):
        hidden_states = model.model(inputs_embeds=batch, output_hidden_states=True).hidden_states
        return torch.stack([states[:, -1] for states in hidden_states[1:]], dim=1)

    # The shape is [layers, width, tokens, width].
    jacobian = torch.func.jacrev(lambda sequence: compute_last_states(sequence[None])[0])(inputs)
    token_norms = estimate_token_norms(lambda batch: compute_last_states(batch)[:, -1], inputs, 2000)
    assert torch.allclose(token_norms, jacobian[-1].square().sum(dim=(0, 2)).sqrt(), rtol=0.05)
    layer_norms = estimate_layer_norms(compute_last_states, inputs, slice(1, 5), 500)
    assert torch.allclose(layer_norms, jacobian[:, :, 1:5].square().sum(dim=(1, 2, 3)).sqrt(), rtol=0.05)


def test_chunks_are_tenths_of_any_length_excluding_last_token():
    assert average_chunks(torch.arange(21.0)) == [2 * index + 0.5 for index in range(10)]
    assert average_chunks(torch.tensor([1.0, 3.0, 99.0])) == [1] * 5 + [3] * 5


def test_one_layer_of_linear_attention_has_flow_of_equation_two():
    p, m, vectors = torch.randn(3, 6, 6, generator=torch.manual_seed(0), dtype=torch.float64)
    d, q = vectors[:2]
    flow = GradientFlow(p, m, is_signed=False)
    terms = flow.compute_query_terms(q[None])
    expected = flow.score(terms, terms.b @ d, (terms.c @ d)[None], flow.compute_information(d))
    flows, _ = compute_linear_attention_flow(torch.stack([p, m])[None], d, q)
    assert flows.item() == pytest.approx(expected.item())


def test_summary_detects_states_that_depend_on_first_and_last_demonstration():
    orders = np.array(list(permutations(range(5))))
    states = np.hstack([4 * np.eye(5)[orders[:, 0]], 3 * np.eye(5)[orders[:, -1]]])
    noise = 0.01 * np.random.default_rng(0).normal(size=states.shape)
    summary = summarize_permutations(orders, states + noise)
    assert summary["frequencies"] == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3, 1])
    assert summary["same_first"] == pytest.approx(0.6, abs=0.01)
    assert summary["same_last"] == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(("encoding", "is_causal"), masks.VARIANTS)
def test_transformer_is_order_invariant_only_without_mask_and_positions(encoding, is_causal):
    torch.manual_seed(0)
    model = masks.Transformer(5, 2, 24, encoding, is_causal=is_causal)
    inputs = torch.randn(1, 4, 24)
    states = model(inputs)[0]
    is_order_invariant = torch.allclose(states[-1], model(inputs[:, [1, 0, 2, 3]])[0, -1], atol=1e-5)
    assert is_order_invariant == (encoding == "none" and not is_causal)
    ignores_later_tokens = torch.allclose(states[:2], model(inputs[:, :2])[0], atol=1e-5)
    assert ignores_later_tokens == is_causal

import pytest
import torch
from support import models

from shotcaller.engine.layers import get_attention_module, merge_attention_heads

ARCHITECTURES = ["llama", "qwen2", "phi", "phi3", "mistral", "gpt2", "gpt_neo", "mpt", "gpt_neox", "bloom"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_merged_p_equals_the_attention_layer_on_one_token(architecture):
    """A single token attends only to itself, so a layer with no biases maps x to Px."""
    model = models.build_random_model(architecture)
    calls = []

    def record_call(module, args, kwargs, output):
        calls.append((args, kwargs, output[0]))

    with get_attention_module(model, 1).register_forward_hook(record_call, with_kwargs=True):
        model(torch.tensor([[5]]))
    args, kwargs, output = calls[0]
    hidden_states = args[0] if args else kwargs["hidden_states"]
    residual = args[1] if architecture == "bloom" else 0
    p, _ = merge_attention_heads(model, 1)
    torch.testing.assert_close(hidden_states @ p.T, output - residual, rtol=1e-4, atol=1e-4)


def test_merged_m_of_gpt2_sums_the_scores_of_the_heads():
    model = models.build_random_model("gpt2")
    d, q = torch.randn(2, 64)
    qkv_projection = model.transformer.h[1].attn.c_attn
    expected = qkv_projection(d)[64:128] @ qkv_projection(q)[:64]
    _, m = merge_attention_heads(model, 1)
    torch.testing.assert_close(d @ m @ q, expected, rtol=1e-4, atol=1e-3)

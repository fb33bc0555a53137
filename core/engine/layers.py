"""Finds a decoder layer's attention module, and merges its heads into the two matrices of linear self-attention."""

from typing import Any

import torch
from torch import Tensor, nn

from shotcaller.errors import ShotcallerError, format_option


def get_decoder_layers(model: Any) -> nn.ModuleList:
    """Return the decoder layers of the transformers `model`."""
    layer_count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == layer_count:
            return module
    raise _build_unsupported_error(model)


def get_attention_module(model: Any, layer: int) -> Any:
    """Return the attention module of the decoder layer of `model` with the index `layer`."""
    decoder_layer = get_decoder_layers(model)[layer]
    attention = _get_submodule(model, decoder_layer, "self_attn", "attn", "attention", "self_attention")
    return getattr(attention, "attention", attention)  # GPT-Neo wraps it in a second module.


def merge_attention_heads(model: Any, layer: int) -> tuple[Tensor, Tensor]:
    """Return P = Σ O_h V_h and M = Σ K_hᵀ Q_h, summed over the heads h of `layer` of `model`, in float32.

    Biases, position embeddings and query and key norms are ignored.
    """
    attention = get_attention_module(model, layer)
    head_count = model.config.get_text_config().num_attention_heads
    output = _get_weight(_get_submodule(model, attention, "o_proj", "out_proj", "c_proj", "dense"))
    hidden_size, attention_size = output.shape
    query, key, value = _get_qkv_weights(model, attention, head_count, attention_size)
    if len(query) != attention_size or key.shape != value.shape or attention_size % len(key):
        raise _build_unsupported_error(model)

    def repeat_for_query_heads(kv_weight: Tensor) -> Tensor:
        kv_heads = kv_weight.view(-1, attention_size // head_count, hidden_size)
        return kv_heads.repeat_interleave(attention_size // len(kv_weight), dim=0).flatten(0, 1)

    return output @ repeat_for_query_heads(value), repeat_for_query_heads(key).T @ query


def _get_qkv_weights(model: Any, attention: Any, head_count: int, attention_size: int) -> tuple[Tensor, Tensor, Tensor]:
    if hasattr(attention, "k_proj"):
        query, key, value = (
            _get_weight(_get_submodule(model, attention, name)) for name in ("q_proj", "k_proj", "v_proj")
        )
    elif model.config.model_type in ("gpt_neox", "bloom"):
        # The fused weight holds the query, key and value of each head in turn.
        fused = _get_weight(attention.query_key_value)
        query, key, value = fused.view(head_count, 3, -1, fused.shape[1]).transpose(0, 1).flatten(1, 2)
    elif model.config.model_type in ("gpt2", "phi3", "mpt"):
        # The fused weight holds all queries, then all keys, then all values.
        fused = _get_weight(_get_submodule(model, attention, "c_attn", "qkv_proj", "Wqkv"))
        query = fused[:attention_size]
        key, value = fused[attention_size:].chunk(2)
    else:
        raise _build_unsupported_error(model)
    return query, key, value


def _get_weight(projection: Any) -> Tensor:
    """Return the float32 weight of `projection` with the shape [outputs, inputs]. GPT-2 stores its transpose."""
    weight = projection.weight.detach().to(torch.float32)
    return weight if isinstance(projection, nn.Linear) else weight.T.contiguous()


def _get_submodule(model: Any, parent: Any, *candidate_names: str) -> Any:
    for name in candidate_names:
        submodule = getattr(parent, name, None)
        if submodule is not None:
            return submodule
    raise _build_unsupported_error(model)


def _build_unsupported_error(model: Any) -> ShotcallerError:
    return ShotcallerError(
        f"GradS cannot read a {model.config.model_type} model's attention: use {format_option('select', 'bm25')}."
    )

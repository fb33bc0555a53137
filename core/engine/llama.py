"""An optimised forward pass for the Llama family, on the weights of its transformers modules.

It fuses the projections that share an input, passes only the output positions through the last layer's MLP, and splits
each layer around attention so that both halves can be compiled.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from shotcaller.engine.hidden_states import HiddenStateSpec
from shotcaller.engine.projections import Fp8Projection, Projection
from shotcaller.engine.runner import ForwardBatch, ModelRunner

# Smaller batches gain nothing from compilation, and a batch of one token would trigger a recompilation.
MIN_COMPILED_TOKENS = 512


class LlamaLayer(nn.Module):
    """The transformers decoder `layer` of a model with `config`, with its linear layers as `projection_type`."""

    def __init__(self, layer: Any, config: Any, projection_type: type[Projection]) -> None:
        super().__init__()
        attention = layer.self_attn
        self.head_size = attention.head_dim
        self.head_count = config.num_attention_heads
        self.kv_head_count = config.num_key_value_heads
        self.scale = attention.scaling
        if config.model_type == "mistral":
            self.sliding_window = config.sliding_window
        else:
            self.sliding_window = vars(attention).get("sliding_window")

        self.norm_epsilon = config.rms_norm_eps
        self.input_norm_weight = layer.input_layernorm.weight
        self.mlp_norm_weight = layer.post_attention_layernorm.weight
        self.head_norm_weights = None
        if hasattr(attention, "q_norm"):
            weights = [attention.q_norm.weight] * self.head_count + [attention.k_norm.weight] * self.kv_head_count
            self.head_norm_weights = nn.Parameter(torch.stack(weights), requires_grad=False)

        self.qkv_projection = projection_type(attention.q_proj, attention.k_proj, attention.v_proj)
        self.output_projection = projection_type(attention.o_proj)
        self.gate_up_projection = projection_type(layer.mlp.gate_proj, layer.mlp.up_proj)
        self.down_projection = projection_type(layer.mlp.down_proj)

    def apply_norm(self, states: Tensor, weight: Tensor | None) -> Tensor:
        """Return the RMS normalisation of `states`, scaled by `weight`."""
        return rms_norm(states, states.shape[-1:], weight, self.norm_epsilon)

    def compute_qkv(self, states: Tensor, cos: Tensor, signed_sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values of `states`, with the rotary embedding `cos` and `signed_sin` applied."""
        heads = self.qkv_projection(self.apply_norm(states, self.input_norm_weight)).unflatten(1, (-1, self.head_size))
        query_key, value = heads.split([self.head_count + self.kv_head_count, self.kv_head_count], dim=1)
        if self.head_norm_weights is not None:
            query_key = self.apply_norm(query_key, None) * self.head_norm_weights
        swapped_halves = query_key.roll(self.head_size // 2, dims=-1)
        query_key = (query_key * cos).addcmul_(swapped_halves, signed_sin)
        return query_key[:, : self.head_count], query_key[:, self.head_count :], value

    def compute_output(self, states: Tensor, attention_output: Tensor) -> Tensor:
        """Return the layer's output, given its input `states` and their `attention_output`."""
        states = self.output_projection(attention_output.flatten(1)).add_(states)
        gate, up = self.gate_up_projection(self.apply_norm(states, self.mlp_norm_weight)).chunk(2, dim=1)
        activations = silu(gate, inplace=gate.is_cpu).mul_(up)
        return self.down_projection(activations).add_(states)


class LlamaRunner(ModelRunner):
    """Runs a Llama-family `model` on packed batches, with 8-bit matrix multiplication if `fp8` is true."""

    def __init__(self, model: Any, *, fp8: bool = False) -> None:
        super().__init__(model)
        projection_type = Fp8Projection if fp8 else Projection
        self.decoder = model.model
        self.head = Projection(model.lm_head)
        self.layers = [LlamaLayer(layer, model.config, projection_type) for layer in self.decoder.layers]
        # These rotary embeddings update their frequencies from the positions of each batch.
        self.is_stateless = self.decoder.rotary_emb.rope_type not in ("dynamic", "longrope")
        self._eager_functions = (LlamaLayer.compute_qkv, LlamaLayer.compute_output)
        self._compiled_functions: tuple[Callable[..., tuple[Tensor, Tensor, Tensor]], Any] | None = None

    def compute_hidden_states(self, batch: ForwardBatch, spec: HiddenStateSpec) -> Tensor:
        """Return the unpooled hidden states that `spec` names, at the output indices of `batch`."""
        assert batch.attention is not None
        states = self.decoder.embed_tokens(batch.token_ids[0])
        output_indices = batch.output_indices
        cos, signed_sin = self._compute_rotary_embedding(states, batch.position_ids)
        if self._compiled_functions and len(states) >= MIN_COMPILED_TOKENS:
            compute_qkv, compute_output = self._compiled_functions
        else:
            compute_qkv, compute_output = self._eager_functions

        for layer_index, layer in enumerate(self.layers[: spec.layer + 1]):
            device = layer.input_norm_weight.device
            if layer_index == 0 or states.device != device:
                states = states.to(device)
                cos = cos.to(device)
                signed_sin = signed_sin.to(device)
                output_indices = output_indices.to(device)
            is_last_layer = layer_index == spec.layer
            if is_last_layer and spec.location == "attention":
                return layer.apply_norm(states[output_indices], layer.input_norm_weight)
            # The queries, keys and values get no local name, so that they are freed before the MLP runs.
            attention_output = batch.attention(
                layer_index, *compute_qkv(layer, states, cos, signed_sin), layer.scale, layer.sliding_window
            )
            if is_last_layer:
                states = layer.compute_output(states[output_indices], attention_output[output_indices])
            else:
                states = compute_output(layer, states, attention_output)
        return self.decoder.norm(states) if spec.layer == self.layer_count - 1 else states

    def compute_logits(self, batch: ForwardBatch) -> Tensor:
        """Return the logits at the output indices of `batch`."""
        states = self.compute_hidden_states(batch, self.final_state_spec)
        return self.head(states.to(self.head.weight.device)).to(self.model.device)

    def compile_layers(self, **options: Any) -> None:
        """Compile both halves of a layer, once for all layers and batch sizes, with the `torch.compile` `options`."""
        if self._compiled_functions:
            return
        # If Triton or a C compiler is missing, the layers continue to run eagerly.
        suppress_errors = torch._dynamo.config.patch(suppress_errors=True)
        compute_qkv, compute_output = (
            suppress_errors(torch.compile(function, dynamic=True, **options)) for function in self._eager_functions
        )
        self._compiled_functions = (compute_qkv, compute_output)

    def _compute_rotary_embedding(self, states: Tensor, position_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the cosines, and the sines with their first half negated, each as [tokens, 1, head size]."""
        cos, sin = self.decoder.rotary_emb(states, position_ids)
        cos = cos[0, :, None]
        sin = sin[0, :, None]
        half_size = sin.shape[-1] // 2
        return cos, torch.cat([-sin[..., :half_size], sin[..., half_size:]], dim=-1)

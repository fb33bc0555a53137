"""The forward pass through transformers' own modules, which works for any model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shotcaller.engine.architectures import TREE_ATTENTION_ARCHITECTURES
from shotcaller.engine.hidden_states import HiddenStateSpec
from shotcaller.engine.layers import get_attention_module, get_decoder_layers

ATTENTION_IMPLEMENTATION = "shotcaller"

# Maps a layer's index, queries, keys, values, scale and sliding window to its attention output, like `TreeAttention`.
type AttentionFunction = Callable[[int, Tensor, Tensor, Tensor, float | None, int | None], Tensor]


@dataclass(frozen=True)
class ForwardBatch:
    """The inputs of one forward pass.

    `token_ids` is either one packed row, with its `position_ids` and `attention`, or several right-padded rows without
    them. `output_indices` selects the positions of the flattened `token_ids` whose outputs are returned.
    """

    token_ids: Tensor
    output_indices: Tensor
    position_ids: Tensor | None = None
    attention: AttentionFunction | None = None


class _StopForwardError(Exception):
    """Ends a forward pass once the requested hidden states have been captured."""


class ModelRunner:
    """Runs the transformers `model`, and replaces its attention if its architecture supports prefix trees."""

    # This runner adds hooks to the model's modules for each batch, so it can run only one batch at a time.
    is_stateless = False

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layer_count = model.config.get_text_config().num_hidden_layers
        self.final_state_spec = HiddenStateSpec("output", self.layer_count - 1, "last")
        self.supports_tree_attention = model.config.model_type in TREE_ATTENTION_ARCHITECTURES
        if self.supports_tree_attention:
            from transformers import AttentionInterface

            AttentionInterface.register(ATTENTION_IMPLEMENTATION, _dispatch_attention)
            model.set_attn_implementation(ATTENTION_IMPLEMENTATION)

    def compute_hidden_states(self, batch: ForwardBatch, spec: HiddenStateSpec) -> Tensor:
        """Return the unpooled hidden states that `spec` names, at the output indices of `batch`."""
        decoder = self.model.base_model
        if spec.location == "output" and spec.layer == self.layer_count - 1:
            return _select_outputs(_run_forward(decoder, batch).last_hidden_state, batch)

        if spec.location == "attention":
            next_module = get_attention_module(self.model, spec.layer)
        else:
            next_module = get_decoder_layers(self.model)[spec.layer + 1]
        captured_states = []

        def capture_input(_module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            captured_states.append(args[0] if args else kwargs["hidden_states"])
            raise _StopForwardError

        with next_module.register_forward_pre_hook(capture_input, with_kwargs=True), suppress(_StopForwardError):
            _run_forward(decoder, batch)
        return _select_outputs(captured_states[0], batch)

    def compute_logits(self, batch: ForwardBatch) -> Tensor:
        """Return the logits at the output indices of `batch`."""

        # Selecting positions at the head's input preserves whatever the model does to its logits afterwards.
        def select_head_inputs(_module: Any, args: tuple[Any, ...]) -> Tensor:
            return _select_outputs(args[0], batch)[None]

        with self.model.get_output_embeddings().register_forward_pre_hook(select_head_inputs):
            return _run_forward(self.model, batch).logits[0].to(self.model.device)

    def compile_layers(self) -> None:
        """Do nothing. Only `LlamaRunner` has a compiled forward pass."""


def _select_outputs(states: Tensor, batch: ForwardBatch) -> Tensor:
    return states.flatten(0, 1)[batch.output_indices.to(states.device)]


def _run_forward(module: Any, batch: ForwardBatch) -> Any:
    packed_inputs = {"position_ids": batch.position_ids, "attend": batch.attention} if batch.attention else {}
    # A causal model never attends to padding on the right, so no token needs masking.
    attention_mask = torch.ones_like(batch.token_ids)
    return module(input_ids=batch.token_ids, attention_mask=attention_mask, use_cache=False, **packed_inputs)


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: AttentionFunction,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_unused: Any,
) -> tuple[Tensor, None]:
    """Adapt transformers' attention interface, whose tensors are [1, heads, tokens, head size], to `attend`."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    output = attend(module.layer_idx, query, key, value, scaling, sliding_window)
    return output[None], None

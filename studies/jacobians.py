"""Estimates the Frobenius norms of Jacobians that are too large to build, by E‖Jv‖² = ‖J‖² for random signs v."""

import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

MAX_BATCH_TOKENS = 2048


def estimate_token_norms(compute_last_state: Callable[[Tensor], Tensor], inputs: Tensor, probe_count: int) -> Tensor:
    """Estimate ‖∂ last state / ∂ input‖ for each token of the [tokens, width] `inputs`, from `probe_count` directions.

    `compute_last_state` maps [batch, tokens, width] to [batch, width].
    """
    generator = torch.Generator().manual_seed(0)
    squared_sum = torch.zeros(())
    for batch in _repeat_in_batches(inputs.detach(), probe_count):
        states = compute_last_state(batch.requires_grad_())
        (gradients,) = torch.autograd.grad(states, batch, _draw_signs(states, generator))
        squared_sum = squared_sum + gradients.float().square().sum(dim=(0, 2))
    return torch.sqrt(squared_sum / probe_count)


def estimate_layer_norms(
    compute_last_states: Callable[[Tensor], Tensor], inputs: Tensor, span: slice, probe_count: int
) -> Tensor:
    """Estimate ‖∂ last state / ∂ `inputs`[`span`]‖ at each layer, from `probe_count` directions.

    `compute_last_states` maps [batch, tokens, width] to [batch, layers, width]. Forward mode covers all layers.
    """
    generator = torch.Generator().manual_seed(0)
    squared_sum = torch.zeros(())
    for batch in _repeat_in_batches(inputs, probe_count):
        directions = torch.zeros_like(batch)
        directions[:, span] = _draw_signs(batch[:, span], generator)
        with warnings.catch_warnings():
            # PyTorch's forward mode calls its own deprecated `torch.jit.script`.
            warnings.filterwarnings("ignore", "`torch.jit.script`")
            tangents = torch.func.jvp(compute_last_states, (batch,), (directions,))[1]
        squared_sum = squared_sum + tangents.float().square().sum(dim=(0, 2))
    return torch.sqrt(squared_sum / probe_count)


def _repeat_in_batches(inputs: Tensor, copy_count: int) -> Iterator[Tensor]:
    batch_size = max(1, MAX_BATCH_TOKENS // len(inputs))
    for start in range(0, copy_count, batch_size):
        yield inputs.repeat(min(batch_size, copy_count - start), 1, 1)


def _draw_signs(template: Tensor, generator: torch.Generator) -> Tensor:
    return (2 * torch.randint(2, template.shape, generator=generator) - 1).to(template)

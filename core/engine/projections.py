"""Linear layers that are fused into one matrix multiplication because they have the same input."""

import math

import torch
from torch import Tensor, nn

from shotcaller.errors import ShotcallerError, format_option

# Up to this many input rows, a CPU is up to three times as fast if each thread reads its own slice of the weights.
MAX_SLICED_ROWS = 160
FP8_DTYPE = torch.float8_e4m3fn
MIN_FP8_CAPABILITY = (8, 9)


class Projection(nn.Module):
    """The concatenated outputs of `linears`. Their weights become views of the fused weight, which saves a copy."""

    def __init__(self, *linears: nn.Linear) -> None:
        super().__init__()
        self.weight = linears[0].weight
        self.bias = linears[0].bias
        if len(linears) > 1:
            self.weight = _create_frozen_parameter(torch.cat([linear.weight for linear in linears]))
            views = self.weight.split([linear.out_features for linear in linears])
            for linear, view in zip(linears, views, strict=True):
                linear.weight.data = view
            if self.bias is not None:
                self.bias = _create_frozen_parameter(torch.cat([linear.bias for linear in linears]))

    def forward(self, inputs: Tensor) -> Tensor:
        """Project `inputs`, which has the shape [rows, input features]."""
        outputs = self._multiply_by_weight(inputs)
        return outputs if self.bias is None else outputs + self.bias

    def _multiply_by_weight(self, inputs: Tensor) -> Tensor:
        if not inputs.is_cpu or len(inputs) > MAX_SLICED_ROWS:
            return inputs @ self.weight.T
        slice_count = math.gcd(len(self.weight), torch.get_num_threads())
        weight_slices = self.weight.unflatten(0, (slice_count, -1))
        output_slices = torch.bmm(weight_slices, inputs.T.expand(slice_count, -1, -1))
        return output_slices.flatten(0, 1).T.contiguous()


class Fp8Projection(Projection):
    """A `Projection` whose weights and inputs are quantised to 8 bits, with one scale for each row.

    The original weights are retained, because GradS reads them.
    """

    def __init__(self, *linears: nn.Linear) -> None:
        super().__init__(*linears)
        if self.weight.is_cuda and torch.cuda.get_device_capability(self.weight.device) < MIN_FP8_CAPABILITY:
            raise ShotcallerError(
                f"{format_option('fp8', True)} needs a GPU with 8-bit matrix multiplication (an L4, an H100 or newer), "
                f"got {torch.cuda.get_device_name(self.weight.device)}."
            )
        quantized_weight, weight_scales = _quantize_rows(self.weight)
        self.quantized_weight = _create_frozen_parameter(quantized_weight)
        self.weight_scales = _create_frozen_parameter(weight_scales.T.contiguous())

    def _multiply_by_weight(self, inputs: Tensor) -> Tensor:
        quantized_inputs, input_scales = _quantize_rows(inputs)
        return torch._scaled_mm(
            quantized_inputs,
            self.quantized_weight.T,
            input_scales,
            self.weight_scales,
            out_dtype=inputs.dtype,
            use_fast_accum=True,
        )


def _quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return `matrix` in 8 bits, and the scale of each row."""
    row_maxima = matrix.abs().amax(-1, keepdim=True).float().clamp(min=1e-12)
    scales = row_maxima / torch.finfo(FP8_DTYPE).max
    return (matrix / scales).to(FP8_DTYPE), scales


def _create_frozen_parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)

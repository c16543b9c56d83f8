"""Quantization-aware training: layers that round as int8 would, and still learn.

A filter is scaled by its own largest weight. Folding a batch norm into it only multiplies that scale, and changes no
integer. So the batch norms train as they are, and are folded at the end without any error.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from launcher.errors import RequestError
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.hooks.hook import Hook
from launcher.spec.options.compression import NEEDS_TORCHAO

try:
    from torchao.quantization import MappingType, PerAxis, choose_qparams_affine_with_min_max, quantize_affine
    from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer
except ImportError:
    raise RequestError(NEEDS_TORCHAO) from None

# x86 without VNNI adds two products in 16 bits, which inputs up to 255 would overflow.
TOP = 127
LEAST_WEIGHT = 0.01  # of a step, in the moving average of the ranges


class Rounding(nn.Module):
    """Stands in for a convolution or a linear layer, with its very parameters."""

    launcher_int8_range: torch.Tensor  # the least and the greatest, alike on every rank
    seen: torch.Tensor  # by this rank, in this step

    def __init__(self, layer: nn.Conv2d | nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.geometry: Any = None
        self._forward_pre_hooks = layer._forward_pre_hooks  # such as model.dropout
        if isinstance(layer, nn.Conv2d):
            self.geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        self.register_buffer("launcher_int8_range", layer.weight.new_zeros(2))
        self.register_buffer("seen", layer.weight.new_zeros(2), persistent=False)
        self._weights = IntxFakeQuantizer(IntxFakeQuantizeConfig(torch.int8, PerAxis(0), is_symmetric=True))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.training:
            least, greatest = inputs.detach().aminmax()
            self.seen.copy_(torch.stack([self.seen[0].minimum(least), self.seen[1].maximum(greatest)]))
        scale, zero = _grid(
            self.launcher_int8_range.where(self.launcher_int8_range.any(), self.seen)
        )  # the latter in the first step
        inputs = torch.fake_quantize_per_tensor_affine(inputs, scale, zero, 0, TOP)
        weight = self._weights(self.weight.flatten(1)).view(self.weight.shape)
        if self.geometry is None:
            return functional.linear(inputs, weight, self.bias)
        return functional.conv2d(inputs, weight, self.bias, *self.geometry)

    @torch.no_grad()
    def integers(self) -> tuple[torch.Tensor, torch.Tensor, float, int]:
        """The weights, their scales, and the inputs' scale and zero point."""
        flat = self.weight.flatten(1)
        self._weights(flat)
        scales, (scale, zero) = self._weights.scale, _grid(self.launcher_int8_range)
        weights = quantize_affine(flat, (1, flat.shape[1]), scales, self._weights.zero_point, torch.int8)
        return weights.view(self.weight.shape), scales.flatten(), float(scale), int(zero)


def _grid(span: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return choose_qparams_affine_with_min_max(
        span[0], span[1], MappingType.ASYMMETRIC, (), torch.uint8, 0, TOP, zero_point_dtype=torch.int32
    )


def can_round(layer: Any) -> bool:
    is_plain = type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return (is_plain or type(layer) is nn.Linear) and layer.weight[0].numel() > 1  # torchao refuses a filter of one


def prepare(model: nn.Module, layers: Iterable[str]) -> None:
    for name in layers:
        layer: Any = model.get_submodule(name)
        model.set_submodule(name, Rounding(layer).train(layer.training))


class Calibration(Hook):
    """The ranges decide what a step computes, so they are kept alike on all ranks, as a checkpoint has them."""

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self._layers, self._backend = [layer for layer in model.modules() if isinstance(layer, Rounding)], backend

    def after_update(self, step: int) -> None:
        seen = [layer.seen for layer in self._layers]
        mean = self._backend.sum(torch.stack(seen)) / self._backend.world.size
        ranges = [layer.launcher_int8_range for layer in self._layers]
        torch._foreach_lerp_(ranges, list(mean), max(LEAST_WEIGHT, 1 / (step + 1)))
        torch._foreach_zero_(seen)

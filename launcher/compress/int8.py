"""A trained model's rounding layers, as oneDNN's int8 convolutions. They are part of torch, and run on CPUs."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from launcher.compress.quantizing import TOP, Rounding

POINTWISE = (1, 1), (0, 0), (1, 1), 1


class Int8(nn.Module):
    """It takes and returns floats. A linear layer is a convolution over one pixel."""

    weight: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor
    zeros: torch.Tensor

    def __init__(self, layer: Rounding, norm: Any) -> None:
        super().__init__()
        weight, scales, self._scale, self._zero = layer.integers()
        bias = torch.zeros_like(scales) if layer.bias is None else layer.bias
        if norm is not None:
            factor = norm.weight * (norm.running_var + norm.eps).rsqrt()
            scales, bias = scales * factor, (bias - norm.running_mean) * factor + norm.bias
        self._is_linear, self._geometry = layer.geometry is None, layer.geometry or POINTWISE
        tensors = {"weight": weight[..., None, None] if self._is_linear else weight, "scales": scales, "bias": bias}
        for name, tensor in (tensors | {"zeros": torch.zeros(1, dtype=torch.int64)}).items():
            self.register_buffer(name, tensor.detach().contiguous())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        maps = inputs.reshape(-1, inputs.shape[-1], 1, 1) if self._is_linear else inputs
        whole = (maps * (1 / self._scale)).round_().add_(self._zero).clamp_(0, TOP).to(torch.uint8)
        grid, kernels = (self._scale, self._zero), torch.ops.onednn
        # A file cannot hold oneDNN's own layout, which depends on the processor.
        packed = kernels.qconv_prepack(self.weight, self.scales, *grid, *self._geometry, None)
        weights = (packed, self.scales, self.zeros, self.bias)
        # No activation is fused. Its list of arguments is not empty only because torch.export cannot save one that is.
        output = kernels.qconv_pointwise(
            whole, *grid, *weights, *self._geometry, 1.0, 0, torch.float32, "none", [0.0], ""
        )
        return output.reshape(*inputs.shape[:-1], -1) if self._is_linear else output


def convert(model: nn.Module, norm_after: Mapping[str, str]) -> None:
    _let_export_trace_packing()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Rounding):
            norm = model.get_submodule(norm_after[name]) if name in norm_after else None
            norm = norm if _can_fold(norm) else None
            model.set_submodule(name, Int8(layer, norm))
            if norm is not None:
                model.set_submodule(norm_after[name], nn.Sequential(*norm.children()))  # timm's hold their activation


def _can_fold(norm: nn.Module | None) -> bool:
    """Any other subclass may do more than normalise."""
    return type(norm) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm) or type(norm).__name__ == "BatchNormAct2d"


@functools.cache
def _let_export_trace_packing() -> None:
    torch.library.register_fake("onednn::qconv_prepack")(lambda weight, *_: torch.empty_like(weight))

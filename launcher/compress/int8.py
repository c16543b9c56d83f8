"""A trained model's rounding layers, as oneDNN's int8 kernels. They are part of torch, and run on CPUs."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from launcher.compress.quantization import TOP, Rounding

# A file cannot hold the layout that oneDNN's convolutions want of their weights, so each call would rearrange them.
# Its matrix product takes them as they are, but needs the input's patches copied, which is cheaper from this width on.
WIDE = 128
# No activation is fused. Its list of arguments is not empty only because torch.export cannot save one that is.
AS_FLOATS = 1.0, 0, torch.float32, "none", [0.0], ""


class Int8(nn.Module):
    """It takes and returns floats."""

    weight: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor
    zeros: torch.Tensor

    def __init__(self, layer: Rounding, norm: Any, channels_last: bool) -> None:
        super().__init__()
        self._channels_last = channels_last
        weight, scales, self._scale, self._zero = layer.integers()
        bias = torch.zeros_like(scales) if layer.bias is None else layer.bias
        if norm is not None:
            factor = norm.weight * (norm.running_var + norm.eps).rsqrt()
            scales, bias = scales * factor, (bias - norm.running_mean) * factor + norm.bias
        self._geometry, self._kernel = layer.geometry, tuple(weight.shape[2:])
        is_grouped = layer.geometry is not None and layer.geometry[-1] > 1
        if not is_grouped and (len(weight) >= WIDE or set(self._kernel) <= {1}):
            weight = weight.movedim(1, -1).flatten(1).T
            bias = bias - self._zero * self._scale * scales * weight.sum(0)  # or oneDNN would sum them in each call
        tensors = {"weight": weight, "scales": scales, "bias": bias, "zeros": torch.zeros(1, dtype=torch.int64)}
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach().contiguous())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        whole = (inputs * (1 / self._scale)).round_().add_(self._zero).clamp_(0, TOP).to(torch.uint8)
        if self._geometry is None:
            return self._product(whole)
        maps = self._convolution(whole)
        return maps if self._channels_last else maps.clone(memory_format=torch.contiguous_format)

    def _convolution(self, whole: torch.Tensor) -> torch.Tensor:
        if self.weight.dim() == 2:
            return self._product(self._patches(whole)).permute(0, 3, 1, 2)
        grid, kernels = (self._scale, self._zero), torch.ops.onednn
        packed = kernels.qconv_prepack(self.weight, self.scales, *grid, *self._geometry, None)
        weights = packed, self.scales, self.zeros, self.bias
        return kernels.qconv_pointwise(whole, *grid, *weights, *self._geometry, *AS_FLOATS)

    def _patches(self, maps: torch.Tensor) -> torch.Tensor:
        """(batch, height, width, all that a filter sees there)"""
        strides, (rows, columns), gaps, _ = self._geometry
        maps = maps.permute(0, 2, 3, 1)
        if rows or columns:
            maps = functional.pad(maps, (0, 0, columns, columns, rows, rows), value=self._zero)
        for axis, side, stride, gap in zip((1, 2), self._kernel, strides, gaps, strict=True):
            maps = maps.unfold(axis, (side - 1) * gap + 1, stride)
            maps = maps[..., ::gap] if gap > 1 else maps
        # A copy in any case: left to choose between that and a view, the export would take only some sizes.
        return maps.movedim(3, -1).clone(memory_format=torch.contiguous_format).flatten(3)

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        weights = self.weight.to_mkldnn(), self.scales, self.zeros, self.bias
        return torch.ops.onednn.qlinear_pointwise(rows, self._scale, 0, *weights, *AS_FLOATS)


def convert(model: nn.Module, norm_after: Mapping[str, str], channels_last: bool = True) -> None:
    """`channels_last` is faster, and safe if the model has trained with it."""
    _let_export_trace_packing()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Rounding):
            norm = model.get_submodule(norm_after[name]) if name in norm_after else None
            norm = norm if _can_fold(norm) else None
            model.set_submodule(name, Int8(layer, norm, channels_last))
            if norm is not None:
                model.set_submodule(norm_after[name], nn.Sequential(*norm.children()))  # timm's hold their activation


def _can_fold(norm: nn.Module | None) -> bool:
    """Any other subclass may do more than normalise."""
    return type(norm) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm) or type(norm).__name__ == "BatchNormAct2d"


@functools.cache
def _let_export_trace_packing() -> None:
    torch.library.register_fake("onednn::qconv_prepack")(lambda weight, *_: torch.empty_like(weight))

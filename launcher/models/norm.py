"""Batch norm that is synchronised over the ranks, or fused with an activation as InPlace-ABN, or both.

torch's SyncBatchNorm needs a GPU and torch.distributed. This one needs only a function that sums over the ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Total = Callable[[torch.Tensor], torch.Tensor]
SLOPE = 0.01


def _across(maps: torch.Tensor) -> list[int]:
    return [0, *range(2, maps.dim())]


def _by_channel(values: torch.Tensor, maps: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (maps.dim() - 2))


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _Normalize(torch.autograd.Function):
    """Given the batch's own statistics, whose dependence on the input the backward pass accounts for.

    Activated, it keeps its output, which the next layer keeps anyway, and not its input (Rota Bulò et al. 2018).
    """

    @staticmethod
    def forward(ctx: Any, maps: Any, scale: Any, shift: Any, mean: Any, variance: Any, count: Any, norm: "Norm") -> Any:
        mean, variance = mean.to(scale.dtype), variance.to(scale.dtype)
        output = functional.batch_norm(maps, mean, variance, scale, shift, False, 0, norm.eps)
        if norm.activated:
            functional.leaky_relu_(output, SLOPE)
        ctx.activated, ctx.total = norm.activated, norm.total
        ctx.save_for_backward(
            output if norm.activated else maps, scale, shift, mean, (_wide(variance) + norm.eps).rsqrt(), count
        )
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        kept, scale, shift, mean, inverse, count = ctx.saved_tensors
        gradient, maps = _wide(gradients[0]), _wide(kept)
        if ctx.activated:
            gradient = torch.where(maps > 0, gradient, gradient * SLOPE)
            normal = (functional.leaky_relu(maps, 1 / SLOPE) - _by_channel(shift, maps)) / _by_channel(scale, maps)
        else:
            normal = (maps - _by_channel(mean, maps)) * _by_channel(inverse, maps)
        own = torch.stack([(gradient * normal).sum(_across(maps)), gradient.sum(_across(maps))])
        along, level = (_by_channel(part, maps) for part in (ctx.total(own) if ctx.total else own) / count)
        of_input = (gradient - level - normal * along) * _by_channel(scale * inverse, maps)
        return of_input.to(kept.dtype), own[0].to(scale.dtype), own[1].to(scale.dtype), None, None, None, None


class Norm(nn.modules.batchnorm._BatchNorm):
    """Takes the place of a batch norm, and its very parameters."""

    def __init__(self, plain: nn.modules.batchnorm._BatchNorm, activated: bool, total: Total | None) -> None:
        super().__init__(plain.num_features, plain.eps, plain.momentum)
        self.weight, self.bias, self.activated, self.total = plain.weight, plain.bias, activated, total
        self._buffers = plain._buffers
        self._modules = plain._modules  # timm's BatchNormAct2d has the layers that follow it as children
        self._following = list(plain._modules)

    @staticmethod
    def can_replace(plain: nn.modules.batchnorm._BatchNorm) -> bool:
        return plain.affine and plain.track_running_stats and plain.momentum is not None

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        # Inverting needs a scale that is never 0. Not abs, which has no gradient at 0, where it would then stay.
        scale = torch.where(self.weight < 0, -self.weight, self.weight) + self.eps if self.activated else self.weight
        if self.training:
            output = (_train_together if self.total else _train)(self, maps, scale)
        else:
            output = functional.batch_norm(
                maps, self.running_mean, self.running_var, scale, self.bias, False, 0, self.eps
            )
            output = functional.leaky_relu(output, SLOPE) if self.activated else output
        for name in self._following:
            output = getattr(self, name)(output)
        return output


def _train(norm: Any, maps: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        variance, mean = torch.var_mean(_wide(maps), _across(maps), correction=0)
        count = mean.new_full((), maps.numel() // len(mean))
        if norm.total:
            # In double precision, because the variance is then a difference of squares.
            sums = torch.stack([torch.ones_like(mean), mean.double(), variance + mean.double() ** 2]) * count
            counts, first, second = norm.total(sums)
            count, mean, variance = (
                x.to(mean.dtype) for x in (counts[0], first / counts, second / counts - (first / counts) ** 2)
            )
            variance = variance.clamp(min=0)
        norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), norm.momentum)
        norm.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(norm.running_var.dtype), norm.momentum)
        norm.num_batches_tracked.add_(1)
    return _Normalize.apply(maps, scale, norm.bias, mean, variance, count, norm)


_train_together = torch.compiler.disable(_train)  # a backend's collectives cannot be compiled

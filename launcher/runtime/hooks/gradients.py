"""Hooks that change the gradients after they are averaged over the ranks and before the optimizer uses them."""

from typing import Any

import torch

from launcher.runtime.hooks.hook import Hook


class L1Penalty(Hook):
    """Adds the gradient of an L1 penalty. `coefficients` pairs each penalised weight with its coefficient."""

    def __init__(self, coefficients: list[tuple[torch.Tensor, float]]) -> None:
        self._coefficients = coefficients

    def before_update(self, step: int) -> None:
        for weight, coefficient in self._coefficients:
            if weight.grad is not None:
                weight.grad.add_(weight.detach().sign(), alpha=coefficient)


class Masks(Hook):
    """Multiplies gradients by fixed masks. `parameters` and `masks` are both keyed by parameter name.

    Checkpoints store the masks, so a resumed run needs neither their files nor the weights that they were made from.
    """

    def __init__(self, parameters: dict[str, torch.Tensor], masks: dict[str, torch.Tensor]) -> None:
        self._parameters = parameters
        self._masks = {name: mask.to(parameters[name].device) for name, mask in masks.items()}

    def before_update(self, step: int) -> None:
        for name, mask in self._masks.items():
            if (gradient := self._parameters[name].grad) is not None:
                gradient.mul_(mask)

    def state_dict(self) -> dict[str, Any]:
        return self._masks


class Clipping(Hook):
    """Clips each gradient element to ±`value`, then the gradients' total norm to `norm`. None skips that limit."""

    def __init__(self, weights: list[torch.Tensor], norm: float | None, value: float | None) -> None:
        self._weights, self._norm, self._value = weights, norm, value

    def before_update(self, step: int) -> None:
        if self._value:
            torch.nn.utils.clip_grad_value_(self._weights, self._value)
        if self._norm:
            torch.nn.utils.clip_grad_norm_(self._weights, self._norm)

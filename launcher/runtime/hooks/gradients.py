"""What is done to the gradients between their reduction and the update."""

from typing import Any

import torch

from launcher.runtime.hooks.hook import Hook


class L1Penalty(Hook):
    def __init__(self, strengths: list[tuple[torch.Tensor, float]]) -> None:
        self._strengths = strengths

    def before_update(self, step: int) -> None:
        for weight, strength in self._strengths:
            if weight.grad is not None:
                weight.grad.add_(weight.detach().sign(), alpha=strength)


class Masks(Hook):
    """The masks are state: a resumed run needs neither their files nor the weights that they were made from."""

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
    def __init__(self, weights: list[torch.Tensor], norm: float | None, value: float | None) -> None:
        self._weights, self._norm, self._value = weights, norm, value

    def before_update(self, step: int) -> None:
        if self._value:
            torch.nn.utils.clip_grad_value_(self._weights, self._value)
        if self._norm:
            torch.nn.utils.clip_grad_norm_(self._weights, self._norm)

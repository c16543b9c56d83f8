"""Fused optimizers, and their state by parameter name."""

from collections.abc import Callable
from typing import Any

import torch

from launcher.spec.training import Optimizer

Parameters = dict[str, torch.Tensor]


def _sgd(weights: list[torch.Tensor], options: Optimizer) -> torch.optim.Optimizer:
    nesterov = options.name == "nesterov"
    sgd = torch.optim.SGD(
        weights, options.lr, options.momentum, weight_decay=options.weight_decay, nesterov=nesterov, fused=True
    )
    # The fused kernel fills these in its first step. If an overflow skips that step, they stay uninitialised.
    for weight in weights if options.momentum else ():
        sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd


def _adamw(weights: list[torch.Tensor], options: Optimizer) -> torch.optim.Optimizer:
    return torch.optim.AdamW(
        weights, options.lr, (options.momentum, 0.999), weight_decay=options.weight_decay, fused=True
    )


OPTIMIZERS: dict[str, Callable[[list[torch.Tensor], Optimizer], torch.optim.Optimizer]] = {
    "sgd": _sgd,
    "nesterov": _sgd,
    "adamw": _adamw,
}


def build_optimizer(parameters: Parameters, options: Optimizer) -> torch.optim.Optimizer:
    return OPTIMIZERS[options.name](list(parameters.values()), options)


class OptimizerState:
    """The optimizer as a part of a checkpoint, as `parameter/slot`. Its settings always come from the job."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: Parameters) -> None:
        self._optimizer, self._parameters = optimizer, parameters

    def state_dict(self) -> dict[str, Any]:
        slots = {name: self._optimizer.state.get(weight, {}) for name, weight in self._parameters.items()}
        return {f"{name}/{slot}": value for name in slots for slot, value in slots[name].items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, value in state.items():
            name, _, slot = key.rpartition("/")
            weight = self._parameters[name]
            if torch.is_tensor(value):
                # A fused kernel walks memory in order, so a slot must be laid out as its channels-last weight is.
                like_weight = value.shape == weight.shape
                value = torch.empty_like(weight).copy_(value) if like_weight else value.to(weight.device)
            self._optimizer.state[weight][slot] = value

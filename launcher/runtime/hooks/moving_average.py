"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from launcher.runtime.hooks.hook import Hook
from launcher.runtime.precision import FullWeights

PART = "ema"
UPDATES = "/updates"


class MovingAverage(Hook):
    """Of the parameters and the batch norms' statistics. Its decay starts low, to forget the initial weights."""

    def __init__(self, weights: FullWeights, decay: float, every: int) -> None:
        self._weights, self._decay, self._every = weights, decay, every
        self._mean: dict[str, Any] = {}  # from the first update on, which comes after any restoring
        self._updates = 0

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        if (step + 1) % self._every:
            return
        now = self._weights.state_dict()
        self._mean = self._mean or _copy(now)
        real = [name for name, value in now.items() if torch.is_tensor(value) and value.is_floating_point()]
        decay = min(self._decay, (1 + self._updates) / (10 + self._updates))
        torch._foreach_lerp_([self._mean[name] for name in real], [now[name] for name in real], 1 - decay)
        self._mean |= {name: now[name] for name in now.keys() - real}
        self._updates += 1

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The model has the averaged weights meanwhile."""
        trained = _copy(self._weights.state_dict())
        self._weights.load_state_dict(self._mean or trained)
        try:
            yield
        finally:
            self._weights.load_state_dict(trained)

    def state_dict(self) -> dict[str, Any]:
        return self._mean and self._mean | {UPDATES: self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._updates, self._mean = state[UPDATES], _copy(self._weights.state_dict())
            for name, value in self._mean.items():
                self._mean[name] = value.copy_(state[name]) if torch.is_tensor(value) else state[name]


def scored_weights(parts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Those of a checkpoint that its scores are of."""
    return {name: value for name, value in (parts.get(PART) or parts["model"]).items() if name != UPDATES}


def _copy(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value.detach().clone() if torch.is_tensor(value) else value for name, value in state.items()}

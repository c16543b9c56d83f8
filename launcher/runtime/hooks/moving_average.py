"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from launcher.runtime.hooks.hook import Hook
from launcher.runtime.precision import FullWeights

EMA_PART = "ema"  # the name of the average's part in a checkpoint
UPDATES_KEY = "/updates"  # the key, in that part, of the number of updates so far


class MovingAverage(Hook):
    """Keeps an exponential moving average of the parameters and batch norm statistics, updated every `every` steps.

    The decay starts low and rises to `decay`, so that the average soon forgets the initial weights.
    """

    def __init__(self, weights: FullWeights, decay: float, every: int) -> None:
        self._weights, self._decay, self._every = weights, decay, every
        self._average: dict[str, Any] = {}  # It is filled lazily, because the model's weights may yet be restored.
        self._updates = 0

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        if (step + 1) % self._every:
            return
        current = self._weights.state_dict()
        self._average = self._average or _clone_state(current)
        floats = [name for name, value in current.items() if torch.is_tensor(value) and value.is_floating_point()]
        decay = min(self._decay, (1 + self._updates) / (10 + self._updates))
        torch._foreach_lerp_([self._average[name] for name in floats], [current[name] for name in floats], 1 - decay)
        self._average |= {name: current[name] for name in current.keys() - floats}
        self._updates += 1

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model the averaged weights for the duration of the `with` block, then restore the trained ones."""
        trained = _clone_state(self._weights.state_dict())
        self._weights.load_state_dict(self._average or trained)
        try:
            yield
        finally:
            self._weights.load_state_dict(trained)

    def state_dict(self) -> dict[str, Any]:
        return self._average | {UPDATES_KEY: self._updates} if self._average else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._updates = state[UPDATES_KEY]
            # The stored values are copied into a clone, so that each tensor has the model's device and layout.
            self._average = _clone_state(self._weights.state_dict())
            for name, value in self._average.items():
                self._average[name] = value.copy_(state[name]) if torch.is_tensor(value) else state[name]


def validated_weights(parts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the weights that a checkpoint was validated with: its moving average if it has one, or else its model."""
    return {name: value for name, value in (parts.get(EMA_PART) or parts["model"]).items() if name != UPDATES_KEY}


def _clone_state(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value.detach().clone() if torch.is_tensor(value) else value for name, value in state.items()}

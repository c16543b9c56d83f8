"""What can be added to a training step without changing the loop."""

import random
from typing import Any

import numpy as np
import torch


class Hook:
    """`step` counts from 0. A hook's state is a part of every checkpoint, under the name that it was given."""

    def before_step(self, step: int) -> None:
        """Before the first forward pass."""

    def before_update(self, step: int) -> None:
        """The gradients are reduced and unscaled."""

    def after_update(self, step: int) -> None:
        """The weights have changed."""

    def figures(self) -> dict[str, float]:
        """For the line of metrics, at a step that waits for the device anyway."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Given what `state_dict` returned."""


class Reseed(Hook):
    """Makes dropout a function of the seed, the step and the rank, so there is no random state to save."""

    def __init__(self, seed: int, rank: int, device: torch.device) -> None:
        self._seed, self._rank = seed, rank
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._generators.append(torch.cuda.default_generators[device.index])

    def before_step(self, step: int) -> None:
        # The CPU's generator keeps 32 bits. Odd multipliers keep neighbouring seeds, steps and ranks apart in them.
        seed = (self._seed * 0x9E3779B1 + (step + 1) * 0x85EBCA6B + self._rank * 0xC2B2AE35) % 2**63
        for generator in self._generators:
            generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)


class Ramp(Hook):
    """Raises tensors linearly from 0 to `final` over the steps."""

    def __init__(self, tensors: list[torch.Tensor], final: float, steps: int) -> None:
        self._tensors, self._final, self._steps = tensors, final, steps

    def before_step(self, step: int) -> None:
        for tensor in self._tensors:
            tensor.fill_(self._final * (step + 1) / self._steps)

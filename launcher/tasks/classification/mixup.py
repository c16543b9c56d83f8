"""Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019), on the device."""

import math

import numpy as np
import torch

from launcher.data.sampler import MIX
from launcher.runtime.hooks.hook import Hook
from launcher.spec.options.training import Augment


class Mixing(Hook):
    """torchvision's draw from the global generator at each call. These are a function of the seed and the step."""

    def __init__(self, options: Augment, seed: int) -> None:
        self._options, self._seed = options, seed
        self.until = math.inf  # the first step without
        self._share, self._centre = 1.0, list[float]()

    def before_step(self, step: int) -> None:
        options, draw = self._options, np.random.default_rng([self._seed, MIX, step])
        cuts = not options.mixup or (options.cutmix > 0 and draw.random() < 0.5)
        alpha = options.cutmix if cuts else options.mixup
        self._share = draw.beta(alpha, alpha) if alpha and step < self.until else 1.0
        self._centre = draw.random(2).tolist() if cuts else []

    def __call__(self, images: torch.Tensor) -> tuple[torch.Tensor, float]:
        """In place: each image with the one before it, and the share of it that is its own."""
        if self._share == 1:
            return images, 1.0
        if not self._centre:
            return images.lerp_(images.roll(1, 0), 1 - self._share), self._share
        sides, half = images.shape[-2:], math.sqrt(1 - self._share) / 2
        rows, columns = (
            slice(round(max(0, centre - half) * side), round(min(1, centre + half) * side))
            for centre, side in zip(self._centre, sides, strict=True)
        )
        patch = images[..., rows, columns]
        patch.copy_(patch.roll(1, 0))
        return images, 1 - math.prod(patch.shape[-2:]) / math.prod(sides)

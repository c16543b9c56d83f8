"""Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019), applied to a batch on the device."""

import math

import numpy as np
import torch

from launcher.data.sampler import MIX
from launcher.runtime.hooks.hook import Hook
from launcher.spec.options.training import Augment


class Mixing(Hook):
    """Chooses Mixup or CutMix and its strength before each step, and applies that choice when called with a batch.

    torchvision's versions draw from the global generator at each call. Here the draws depend only on the seed and the
    step, so a resumed run repeats them.
    """

    def __init__(self, options: Augment, seed: int) -> None:
        self._options, self._seed = options, seed
        self.end_step = math.inf  # The first step without mixing.
        self._share = 1.0  # The share of each image to keep: lambda in the papers.
        self._patch_centre: list[float] = []  # CutMix's row and column, from 0 to 1. Empty for Mixup.

    def before_step(self, step: int) -> None:
        options, rng = self._options, np.random.default_rng([self._seed, MIX, step])
        use_cutmix = not options.mixup or (options.cutmix > 0 and rng.random() < 0.5)
        alpha = options.cutmix if use_cutmix else options.mixup
        self._share = rng.beta(alpha, alpha) if alpha and step < self.end_step else 1.0
        self._patch_centre = rng.random(2).tolist() if use_cutmix else []

    def __call__(self, images: torch.Tensor) -> tuple[torch.Tensor, float]:
        """Mix each image, in place, with the previous image of the batch.

        Return the images and the share of each image that was kept, which is the weight of its own label in the loss.
        """
        if self._share == 1:
            return images, 1.0
        if not self._patch_centre:
            return images.lerp_(images.roll(1, 0), 1 - self._share), self._share
        sides, half_patch = images.shape[-2:], math.sqrt(1 - self._share) / 2
        rows, columns = (
            slice(round(max(0, centre - half_patch) * side), round(min(1, centre + half_patch) * side))
            for centre, side in zip(self._patch_centre, sides, strict=True)
        )
        patch = images[..., rows, columns]
        patch.copy_(patch.roll(1, 0))
        return images, 1 - math.prod(patch.shape[-2:]) / math.prod(sides)

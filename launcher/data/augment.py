"""What is done to a training image after its crop."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

from launcher.data.decode import Pixels
from launcher.spec.options.training import Augment

# The principal components of ImageNet's colours (Krizhevsky et al. 2012), one to a column, scaled by their eigenvalues.
COMPONENTS = torch.tensor(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
) * torch.tensor([0.2175, 0.0188, 0.0045])


class Augmentation:
    def __init__(self, options: Augment, mean: Sequence[float]) -> None:
        smooth, jitter = InterpolationMode.BILINEAR, options.color_jitter
        policies: dict[str, Callable[[], Any]] = {
            "rand": lambda: v2.RandAugment(options.operations, options.magnitude, interpolation=smooth),
            "auto": lambda: v2.AutoAugment(interpolation=smooth),
            "trivial": lambda: v2.TrivialAugmentWide(interpolation=smooth),
        }
        self._with_pillow = [policies[options.policy]()] if options.policy in policies else []
        if jitter or options.hue_jitter:
            self._with_pillow.append(v2.ColorJitter(jitter, jitter, jitter, options.hue_jitter))
        self._lighting = options.lighting
        blank = [round(255 * min(1, max(0, part))) for part in mean]
        self._erase = v2.RandomErasing(options.erasing, value=blank, inplace=True) if options.erasing else None

    def __call__(self, pixels: Pixels, key: int) -> None:
        """In place, and as a function of `key`."""
        # torchvision draws from the global generator, which without loader workers is also dropout's.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(key)
            if self._with_pillow:
                image = Image.fromarray(pixels)
                for transform in self._with_pillow:
                    image = transform(image)
                pixels[:] = np.asarray(image)
            if self._lighting:
                shift = 255 * self._lighting * COMPONENTS @ torch.randn(3)
                cv2.add(pixels, np.array([*shift.tolist(), 0]), dst=pixels)
            if self._erase:
                self._erase(torch.from_numpy(pixels).permute(2, 0, 1))

"""The augmentations that are applied to a training image after its random crop."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

from launcher.data.decoder import Pixels
from launcher.spec.options.training import Augment

# The principal components of ImageNet's colours (Krizhevsky et al. 2012), one to a column, scaled by their eigenvalues.
COLOUR_COMPONENTS = torch.tensor(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
) * torch.tensor([0.2175, 0.0188, 0.0045])


class Augmentation:
    """Applies the job's `augment` options to one image: a policy, colour jitter, lighting noise and random erasing."""

    def __init__(self, options: Augment, mean: Sequence[float]) -> None:
        bilinear, jitter = InterpolationMode.BILINEAR, options.color_jitter
        policies: dict[str, Callable[[], Any]] = {
            "rand": lambda: v2.RandAugment(options.operations, options.magnitude, interpolation=bilinear),
            "auto": lambda: v2.AutoAugment(interpolation=bilinear),
            "trivial": lambda: v2.TrivialAugmentWide(interpolation=bilinear),
        }
        self._pillow_transforms = [policies[options.policy]()] if options.policy in policies else []
        if jitter or options.hue_jitter:
            self._pillow_transforms.append(v2.ColorJitter(jitter, jitter, jitter, options.hue_jitter))
        self._lighting = options.lighting
        mean_colour = [round(255 * min(1, max(0, channel))) for channel in mean]
        self._erase = v2.RandomErasing(options.erasing, value=mean_colour, inplace=True) if options.erasing else None

    def __call__(self, pixels: Pixels, key: int) -> None:
        """Augment `pixels` in place. `key` seeds the random choices, so the same key gives the same result."""
        # torchvision draws from the global generator, which dropout also uses if there are no loader workers.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(key)
            if self._pillow_transforms:
                image = Image.fromarray(pixels)
                for transform in self._pillow_transforms:
                    image = transform(image)
                pixels[:] = np.asarray(image)
            if self._lighting:
                shift = 255 * self._lighting * COLOUR_COMPONENTS @ torch.randn(3)
                cv2.add(pixels, np.array([*shift.tolist(), 0]), dst=pixels)
            if self._erase:
                self._erase(torch.from_numpy(pixels).permute(2, 0, 1))

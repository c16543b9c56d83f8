"""Turning uint8 images into a model's normalised float input, on the device."""

from collections.abc import Sequence

import torch


class Normalize:
    def __init__(self, mean: Sequence[float], std: Sequence[float], channels_last: bool, device: torch.device) -> None:
        self._scale = torch.tensor([1 / (255 * s) for s in std], device=device)
        self._shift = torch.tensor([-m / s for m, s in zip(mean, std, strict=True)], device=device)
        self._channels_last = channels_last

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """Return (images / 255 - mean) / std, with the colour dimension moved from last to second.

        Moving that dimension copies nothing, and gives the channels-last memory format.
        """
        normalised = torch.addcmul(self._shift, images, self._scale).movedim(-1, 1)
        return normalised if self._channels_last else normalised.contiguous()

"""uint8 images to what a model takes, on the device."""

from collections.abc import Sequence

import torch


class Normalize:
    def __init__(self, mean: Sequence[float], std: Sequence[float], channels_last: bool, device: torch.device) -> None:
        self._scale = torch.tensor([1 / (255 * s) for s in std], device=device)
        self._shift = torch.tensor([-m / s for m, s in zip(mean, std, strict=True)], device=device)
        self._channels_last = channels_last

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """From (batch, ..., colour), which as (batch, colour, ...) is already channels-last."""
        normal = torch.addcmul(self._shift, images, self._scale).movedim(-1, 1)
        return normal if self._channels_last else normal.contiguous()

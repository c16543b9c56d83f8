"""The classes of each pixel of one image: over scales, a flip and overlapping windows."""

import math
from itertools import product

import torch
from torch import nn
from torch.nn import functional

from launcher.spec.tasks.segmentation import SegmentationOptions


def resized(maps: torch.Tensor, size: tuple[int, ...], antialias: bool = False) -> torch.Tensor:
    if maps.shape[2:] == size:
        return maps
    return functional.interpolate(maps, size, mode="bilinear", antialias=antialias)


class Logits(nn.Module):
    """torchvision's models return a dict. A user's may return a tensor, and a smaller one than its input."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = self.model(images)
        return resized((output["out"] if isinstance(output, dict) else output).float(), images.shape[2:])


def window_starts(length: int, side: int, overlap: float) -> list[int]:
    """The fewest that cover `length`, evenly spread."""
    spare = max(0, length - side)
    gaps = math.ceil(spare / max(1, math.floor(side * (1 - overlap))))
    return [number * spare // max(1, gaps) for number in range(gaps + 1)]


def probabilities(
    model: nn.Module, image: torch.Tensor, size: tuple[int, ...], side: int, options: SegmentationOptions
) -> torch.Tensor:
    """(1, classes, *size), for a batch of one."""
    total, logits = image.new_zeros(()), Logits(model)
    for scale, mirrored in product(options.scales, (False, True)[: 1 + options.flip]):
        view = resized(image, tuple(max(1, round(scale * length)) for length in image.shape[2:]), antialias=True)
        view = view.flip(3) if mirrored else view
        chances = _by_windows(logits, view, side if options.windows else max(view.shape[2:]), options.overlap)
        total = total + resized(chances.flip(3) if mirrored else chances, size)
    return total / (len(options.scales) * (1 + options.flip))


def _by_windows(logits: nn.Module, image: torch.Tensor, side: int, overlap: float) -> torch.Tensor:
    total = None
    for top, left in product(*(window_starts(length, side, overlap) for length in image.shape[2:])):
        window = (..., slice(top, top + side), slice(left, left + side))
        chances = logits(image[window]).softmax(1)
        total = chances.new_zeros(*chances.shape[:2], *image.shape[2:]) if total is None else total
        total[window] += chances
    assert total is not None
    return total / total.sum(1, keepdim=True)

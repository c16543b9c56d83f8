"""Predicting the class probabilities of each pixel of an image, over several scales, a flip and sliding windows."""

import math
from itertools import product

import torch
from torch import nn
from torch.nn import functional

from launcher.spec.tasks.segmentation import SegmentationOptions


def resize_maps(maps: torch.Tensor, size: tuple[int, ...], antialias: bool = False) -> torch.Tensor:
    """Resize a batch of images or feature maps bilinearly to `size` (height, width), unless they have that size."""
    if maps.shape[2:] == size:
        return maps
    return functional.interpolate(maps, size, mode="bilinear", antialias=antialias)


class PixelLogits(nn.Module):
    """Wraps a segmentation model so that it returns one fp32 tensor of logits, with the input's height and width.

    torchvision's models return a dict. A user's model may return a tensor, which may be smaller than the input.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output = self.model(images)
        return resize_maps((output["out"] if isinstance(output, dict) else output).float(), images.shape[2:])


def window_starts(length: int, side: int, overlap: float) -> list[int]:
    """Return the offsets of the fewest evenly spaced windows of `side` pixels that cover `length` pixels.

    Neighbouring windows share at least the fraction `overlap` of their side.
    """
    last_start = max(0, length - side)
    steps = math.ceil(last_start / max(1, math.floor(side * (1 - overlap))))
    return [step * last_start // max(1, steps) for step in range(steps + 1)]


def predict_probabilities(
    model: nn.Module, image: torch.Tensor, size: tuple[int, ...], window_side: int, options: SegmentationOptions
) -> torch.Tensor:
    """Return the class probabilities of `image`, a batch of one, as a tensor of (1, classes, *size).

    They are averaged over `options.scales`, and with `options.flip` also over the mirror images.
    """
    total, logits_model = image.new_zeros(()), PixelLogits(model)
    views = list(product(options.scales, (False, True) if options.flip else (False,)))
    for scale, mirrored in views:
        view = resize_maps(image, tuple(max(1, round(scale * length)) for length in image.shape[2:]), antialias=True)
        side = window_side if options.windows else max(view.shape[2:])
        probabilities = _predict_by_windows(logits_model, view.flip(3) if mirrored else view, side, options.overlap)
        total = total + resize_maps(probabilities.flip(3) if mirrored else probabilities, size)
    return total / len(views)


def _predict_by_windows(model: PixelLogits, image: torch.Tensor, side: int, overlap: float) -> torch.Tensor:
    """Return the class probabilities of each pixel of `image`, averaged over the sliding windows that cover it."""
    total = None
    for top, left in product(*(window_starts(length, side, overlap) for length in image.shape[2:])):
        window = (..., slice(top, top + side), slice(left, left + side))
        probabilities = model(image[window]).softmax(1)
        total = probabilities.new_zeros(*probabilities.shape[:2], *image.shape[2:]) if total is None else total
        total[window] += probabilities
    assert total is not None
    return total / total.sum(1, keepdim=True)

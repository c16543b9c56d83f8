"""The random crop of training, and the centre crop of validation."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from launcher.data.decode import Encoded, Pixels

AREA = (0.08, 1.0)
RATIO = 4 / 3
TRIES = 10
DRAWS = 3 + 2 * TRIES  # left, top, flip; then an area and a shape for each try


def random_box(width: int, height: int, draws: Sequence[float]) -> tuple[int, int, int, int]:
    """Left, top, width and height, distributed as in torchvision's RandomResizedCrop."""
    for area_draw, ratio_draw in zip(draws[3::2], draws[4::2], strict=True):
        area = width * height * (AREA[0] + area_draw * (AREA[1] - AREA[0]))
        ratio = RATIO ** (2 * ratio_draw - 1)
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            return int(draws[0] * (width - w + 1)), int(draws[1] * (height - h + 1)), w, h
    w, h = min(width, round(height * RATIO)), min(height, round(width * RATIO))
    return (width - w) // 2, (height - h) // 2, w, h


def flips(draws: Sequence[float]) -> bool:
    return draws[2] < 0.5


def random_crop(image: Encoded, draws: Sequence[float], out: Pixels) -> None:
    size = len(out)
    left, top, width, height = random_box(image.width, image.height, draws)
    # OpenCV's linear resize does not antialias. The decoder's reduction does, and leaves it a factor under 2.
    times = min(width, height) // size
    pixels, by = image.top(top + height, 8 if times >= 8 else 4 if times >= 4 else 2 if times >= 2 else 1)
    crop = pixels[top // by : -(-(top + height) // by), left // by : -(-(left + width) // by)]
    far = min(crop.shape[:2]) > 2 * size
    cv2.resize(crop, (size, size), dst=out, interpolation=cv2.INTER_AREA if far else cv2.INTER_LINEAR)
    if flips(draws):
        cv2.flip(out, 1, dst=out)


def fixed_crops(image: Encoded, short_side: int, outs: Pixels) -> None:
    """torchvision's Resize and CenterCrop, on which published scores rest; with room for more, also the corners.

    Only what a crop keeps is resized.
    """
    size, shorter, whole = outs.shape[1], min(image.width, image.height), Image.fromarray(image.pixels())
    width, height = int(short_side * image.width / shorter), int(short_side * image.height / shorter)
    right, bottom = width - size, height - size
    places = ((round(right / 2), round(bottom / 2)), (0, 0), (right, 0), (0, bottom), (right, bottom))
    for out, (left, top) in zip(outs, places, strict=False):
        box = (
            left * image.width / width,
            top * image.height / height,
            (left + size) * image.width / width,
            (top + size) * image.height / height,
        )
        out[:] = np.asarray(whole.resize((size, size), Image.Resampling.BILINEAR, box))

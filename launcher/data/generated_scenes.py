"""Synthetic scenes with boxes and masks, for trial runs: coloured shapes on noise."""

import io
from typing import Any

import cv2
import numpy as np
import simplejpeg
from PIL import Image

SHAPES = {"red box": (200, 60, 50), "green disc": (60, 180, 70), "blue box": (60, 80, 210)}
SIZES = {"train": 200, "val": 20}  # The number of scenes in each split.


def _layout(split: str, index: int) -> tuple[np.random.Generator, tuple[int, int], list[tuple[int, list[int]]]]:
    """Return a scene's random generator, its (height, width), and its shapes.

    A shape is its index in SHAPES and its box, as [left, top, width, height].
    """
    random = np.random.default_rng([list(SIZES).index(split), index])
    size, shapes = random.integers(72, 112, 2), []
    for _ in range(random.integers(1, 4)):
        sides = random.integers(16, 44, 2)
        shapes.append((int(random.integers(len(SHAPES))), [*random.integers(0, size[::-1] - sides), *sides]))
    return random, (int(size[0]), int(size[1])), [(kind, [int(x) for x in box]) for kind, box in shapes]


class GeneratedScenes:
    """The scenes of a split as JPEGs or, with `masks`, as PNG masks: 0 is background, and the classes count from 1."""

    def __init__(self, split: str, masks: bool = False) -> None:
        self._split, self._masks = split, masks

    def name(self, index: int) -> str:
        return f"generated {self._split} scene {index}"

    def read(self, index: int) -> bytes:
        random, size, shapes = _layout(self._split, index)
        mask = np.zeros(size, np.uint8)
        for kind, (left, top, width, height) in shapes:
            if list(SHAPES)[kind].endswith("disc"):
                cv2.ellipse(mask, ((left + width / 2, top + height / 2), (width, height), 0), [kind + 1], -1)
            else:
                mask[top : top + height, left : left + width] = kind + 1
        if self._masks:
            Image.fromarray(mask).save(content := io.BytesIO(), "PNG")
            return content.getvalue()
        pixels = np.array([(120, 120, 120), *SHAPES.values()])[mask] + random.integers(-40, 40, (*size, 1))
        return simplejpeg.encode_jpeg(pixels.astype(np.uint8), quality=85)


def as_coco(split: str) -> dict[str, Any]:
    """Return the boxes of the split's scenes as the content of a COCO annotation file."""
    scenes = [_layout(split, index)[1:] for index in range(SIZES[split])]
    objects = [(index, kind, box) for index, (_, shapes) in enumerate(scenes) for kind, box in shapes]
    return {
        "categories": [{"id": kind, "name": name} for kind, name in enumerate(SHAPES)],
        "images": [{"id": i, "file_name": "", "height": h, "width": w} for i, ((h, w), _) in enumerate(scenes)],
        "annotations": [{"image_id": index, "category_id": kind, "bbox": box} for index, kind, box in objects],
    }

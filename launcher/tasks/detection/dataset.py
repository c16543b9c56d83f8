"""Whole batches of images with their boxes.

`boxes` has a row for each object: left, top, right and bottom in the input's pixels, and a label.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.decode import UNREADABLE, Pixels, why_unreadable
from launcher.data.draws import uniforms
from launcher.data.loader import Dataset, HostBatch
from launcher.data.sampler import BatchRequest
from launcher.data.substitutes import Substitutes
from launcher.data.windows import Box, Window, between, blank
from launcher.spec.tasks.detection import DetectionOptions
from launcher.tasks.detection.coco import Annotated

PADDING, UNSURE = -1, -2  # labels. Where a crowd or a mere sliver of an object is, nothing is taught
LEAST_VISIBLE, LEAST_SIDE = 0.25, 1
OF_MOSAIC, OF_IMAGE = 3, 6  # draws: whether, and the centre; which image, zoom, stretch, mirror, left and top


def letterbox(size: Sequence[int], side: int) -> Window:
    """The whole image in its own proportions, in the middle."""
    return Window.placed(size, [side / max(size)] * 2, (0, 0, side, side), (0.5, 0.5))


def boxes_in(window: Window, objects: NDArray[Any]) -> NDArray[np.float64]:
    corners = objects["box"].reshape(-1, 2, 2).cumsum(1)
    whole = window.to_canvas(corners)
    shown = window.clipped(whole)
    sides, whole_sides = shown[:, 2:] - shown[:, :2], whole[:, 2:] - whole[:, :2]
    unsure = objects["crowd"] | (sides.prod(1) < LEAST_VISIBLE * whole_sides.prod(1))
    return np.column_stack([shown, np.where(unsure, UNSURE, objects["label"])])[sides.min(1) >= LEAST_SIDE]


def _padded(rows: list[list[NDArray[np.float64]]]) -> NDArray[np.float32]:
    joined = [np.concatenate([np.zeros((0, 5)), *parts]) for parts in rows]
    boxes = np.tile(np.array([0, 0, 1, 1, PADDING], np.float32), (len(rows), max(1, *map(len, joined)), 1))
    for row, own in enumerate(joined):
        boxes[row, : len(own)] = own
    return boxes


@dataclass(frozen=True)
class TrainingBoxes(Dataset):
    source: Annotated
    options: DetectionOptions
    mean: Sequence[float]
    max_unreadable: int
    augment: Callable[[Pixels, int], None] | None = None

    def __len__(self) -> int:
        return len(self.source)

    def fill(self, order: BatchRequest, images: Pixels) -> HostBatch:
        found: list[list[NDArray[np.float64]]] = [[] for _ in images]
        stand_ins, side = Substitutes(self.source.files.name, len(self), self.max_unreadable, {}), order.size
        blank(images, self.mean)

        def paste(row: int, area: Box, draws: list[float], index: int) -> None:
            zoom, stretch, mirror, *at = draws
            pixels, size = self.source.pixels(index), self.source.sizes[index].tolist()
            scale = between(self.options.zoom, zoom) * side / max(size)
            wider = (1 + self.options.stretch) ** (stretch - 0.5)
            window = Window.placed(size, (scale * wider, scale / wider), area, at, mirror < self.options.mirror)
            part = window.cut(pixels)
            if self.augment:
                self.augment(part, int(order.keys[row]))
            window.part_of(images[row])[:] = part
            found[row].append(boxes_in(window, self.source.objects_of(index)))

        for row, draws in enumerate(uniforms(order.keys, OF_MOSAIC + 4 * OF_IMAGE).tolist()):
            areas = [(0, 0, side, side)]
            if draws[0] < self.options.mosaic:
                x, y = (round(side * (0.25 + draw / 2)) for draw in draws[1:OF_MOSAIC])
                areas = [(0, 0, x, y), (x, 0, side, y), (0, y, x, side), (x, y, side, side)]
            for number, area in enumerate(areas):
                which, *own = draws[OF_MOSAIC + number * OF_IMAGE :][:OF_IMAGE]
                index = int(which * len(self)) if number else int(order.indices[row])
                stand_ins.load(index, partial(paste, row, area, own))
        return HostBatch({"boxes": _padded(found)}, stand_ins.unreadable, {})


@dataclass(frozen=True)
class ValidationBoxes(Dataset):
    """In an image that cannot be read, nothing is found."""

    source: Annotated
    mean: Sequence[float]

    def __len__(self) -> int:
        return len(self.source)

    def fill(self, order: BatchRequest, images: Pixels) -> HostBatch:
        found, readable, unreadable = [], np.ones(len(images), bool), {}
        blank(images, self.mean)
        for row, index in enumerate(order.indices.tolist()):
            window = letterbox(self.source.sizes[index].tolist(), order.size)
            found.append([boxes_in(window, self.source.objects_of(index))])
            try:
                window.part_of(images[row])[:] = window.cut(self.source.pixels(index))
            except UNREADABLE as error:
                unreadable[self.source.files.name(index)], readable[row] = why_unreadable(error), False
        return HostBatch({"boxes": _padded(found), "index": order.indices, "readable": readable}, unreadable, {})

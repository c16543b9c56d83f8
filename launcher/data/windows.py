"""Scaling, shifting and mirroring an image onto a canvas, so that its boxes or its mask can follow exactly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Box = tuple[int, int, int, int]  # The left, top, right and bottom, in pixels.


class Window(NamedTuple):
    """A mapping of a box in an image onto a box in a canvas, which is the array that the model is given.

    Both boxes are in whole pixels, so one resize of the visible part is the whole transformation.
    """

    source: Box  # The part of the image that is visible.
    target: Box  # Where that part lands on the canvas.
    mirrored: bool = False

    @classmethod
    def place(
        cls, size: Sequence[int], scale: Sequence[float], area: Box, at: Sequence[float], mirrored: bool = False
    ) -> "Window":
        """Return the window that scales an image of `size` by `scale`, and puts it in the box `area` of the canvas.

        `size`, `scale` and `at` are (x, y) pairs. `at` aligns the image with the area, from 0 (left or top) to 1 (right
        or bottom). An image that is larger than the area is cropped, and a smaller one leaves a margin.
        """
        spans = []
        for side, factor, start, end, alignment in zip(size, scale, area[:2], area[2:], at, strict=True):
            target_side = min(end - start, max(1, round(side * factor)))
            source_side = min(side, max(1, round(target_side / factor))) if target_side == end - start else side
            source_start = round(alignment * (side - source_side))
            target_start = start + round(alignment * (end - start - target_side))
            spans.append((source_start, source_start + source_side, target_start, target_start + target_side))
        (left, right, x0, x1), (top, bottom, y0, y1) = spans
        return cls((left, top, right, bottom), (x0, y0, x1, y1), mirrored)

    @property
    def scale(self) -> NDArray[np.float64]:
        """The (x, y) factors by which the image is enlarged on the canvas."""
        return np.subtract(self.target[2:], self.target[:2]) / np.subtract(self.source[2:], self.source[:2])

    def canvas_view(self, canvas: NDArray[Any]) -> NDArray[Any]:
        """Return a writable view of the part of `canvas` that the image lands on."""
        return canvas[self.target[1] : self.target[3], self.target[0] : self.target[2]]

    def crop_and_resize(self, image: NDArray[Any], labels: bool = False) -> NDArray[Any]:
        """Return the visible part of `image`, resized and mirrored as it goes onto the canvas.

        With `labels`, the image is a mask of class numbers, so it is resized by nearest neighbour and never blended.
        """
        (left, top, right, bottom), (x0, y0, x1, y1) = self.source, self.target
        # OpenCV's linear resize does not antialias.
        smooth = cv2.INTER_AREA if self.scale.max() < 0.5 else cv2.INTER_LINEAR
        interpolation = cv2.INTER_NEAREST_EXACT if labels else smooth
        part = cv2.resize(image[top:bottom, left:right], (x1 - x0, y1 - y0), interpolation=interpolation)
        return cv2.flip(part, 1) if self.mirrored else part

    def to_canvas(self, boxes: NDArray[Any]) -> NDArray[np.float64]:
        """Map rows of (left, top, right, bottom) from the image to the canvas. They may reach beyond the window."""
        corners = (boxes.reshape(-1, 2, 2) - self.source[:2]) * self.scale + self.target[:2]
        if self.mirrored:
            corners[..., 0] = self.target[0] + self.target[2] - corners[:, ::-1, 0]
        return corners.reshape(-1, 4)

    def clip_boxes(self, boxes: NDArray[Any]) -> NDArray[np.float64]:
        """Clip rows of (left, top, right, bottom) on the canvas to the part that the image covers."""
        return boxes.clip(self.target[:2] * 2, self.target[2:] * 2)

    def to_image(self, boxes: NDArray[Any]) -> NDArray[np.float64]:
        """Clip rows of (left, top, right, bottom) on the canvas, and map them back to the image. Ignores mirroring."""
        return Window(self.target, self.source).to_canvas(self.clip_boxes(boxes))


def log_uniform(span: Sequence[float], draw: float) -> float:
    """Map a uniform `draw` in [0, 1) log-uniformly into `span`, so that halving is as likely as doubling."""
    return span[0] * (span[1] / span[0]) ** draw


def fill_with_mean(canvas: NDArray[np.uint8], mean: Sequence[float]) -> None:
    """Fill `canvas` with the colour `mean` (RGB, from 0 to 1), which becomes zero once normalised."""
    rows = canvas.reshape(-1, canvas.shape[-2] * 3)
    rows[:] = np.tile(np.multiply(mean, 255).clip(0, 255).round().astype(np.uint8), canvas.shape[-2])

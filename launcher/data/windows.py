"""Scaling, shifting and mirroring an image onto a canvas, so that its boxes or its mask can follow exactly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Window(NamedTuple):
    """Both boxes are whole pixels, so one resize of the visible part is the whole transformation."""

    seen: Box  # of the image
    shown: Box  # of the canvas
    mirrored: bool = False

    @classmethod
    def placed(
        cls, size: Sequence[int], scale: Sequence[float], area: Box, at: Sequence[float], mirrored: bool = False
    ) -> "Window":
        """An image of `size`, scaled, then moved by `at` (0 to 1) of the way by which it is smaller or larger."""
        spans = []
        for side, factor, start, end, along in zip(size, scale, area[:2], area[2:], at, strict=True):
            shown = min(end - start, max(1, round(side * factor)))
            seen = min(side, max(1, round(shown / factor))) if shown == end - start else side
            into, onto = round(along * (side - seen)), start + round(along * (end - start - shown))
            spans.append((into, into + seen, onto, onto + shown))
        (left, right, x0, x1), (top, bottom, y0, y1) = spans
        return cls((left, top, right, bottom), (x0, y0, x1, y1), mirrored)

    @property
    def scale(self) -> NDArray[np.float64]:
        return np.subtract(self.shown[2:], self.shown[:2]) / np.subtract(self.seen[2:], self.seen[:2])

    def part_of(self, canvas: NDArray[Any]) -> NDArray[Any]:
        return canvas[self.shown[1] : self.shown[3], self.shown[0] : self.shown[2]]

    def cut(self, image: NDArray[Any], labels: bool = False) -> NDArray[Any]:
        """What goes into `part_of` the canvas. `labels` are not blended."""
        (left, top, right, bottom), (x0, y0, x1, y1) = self.seen, self.shown
        # OpenCV's linear resize does not antialias.
        smooth = cv2.INTER_AREA if self.scale.max() < 0.5 else cv2.INTER_LINEAR
        how = cv2.INTER_NEAREST_EXACT if labels else smooth
        part = cv2.resize(image[top:bottom, left:right], (x1 - x0, y1 - y0), interpolation=how)
        return cv2.flip(part, 1) if self.mirrored else part

    def to_canvas(self, boxes: NDArray[Any]) -> NDArray[np.float64]:
        """Rows of left, top, right and bottom. They can reach beyond what is shown."""
        corners = (boxes.reshape(-1, 2, 2) - self.seen[:2]) * self.scale + self.shown[:2]
        if self.mirrored:
            corners[..., 0] = self.shown[0] + self.shown[2] - corners[:, ::-1, 0]
        return corners.reshape(-1, 4)

    def clipped(self, boxes: NDArray[Any]) -> NDArray[np.float64]:
        return boxes.clip(self.shown[:2] * 2, self.shown[2:] * 2)

    def to_image(self, boxes: NDArray[Any]) -> NDArray[np.float64]:
        """The way back, for a window that is not mirrored."""
        return Window(self.shown, self.seen).to_canvas(self.clipped(boxes))


def between(span: Sequence[float], draw: float) -> float:
    """Evenly on a logarithmic scale, so that halving is as likely as doubling."""
    return span[0] * (span[1] / span[0]) ** draw


def blank(canvas: NDArray[np.uint8], mean: Sequence[float]) -> None:
    """The colour that is zero once normalised."""
    rows = canvas.reshape(-1, canvas.shape[-2] * 3)
    rows[:] = np.tile(np.multiply(mean, 255).clip(0, 255).round().astype(np.uint8), canvas.shape[-2])

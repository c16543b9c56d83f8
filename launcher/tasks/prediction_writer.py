"""Where a validation leaves the predictions that were asked for. Each file has one writer: its sample's rank."""

import colorsys
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from launcher.data.decode import Pixels
from launcher.runs.files import replace_file
from launcher.runtime.learner import Batch

LEAST_SIDE = 224


@dataclass(frozen=True)
class PredictionWriter:
    folder: Path = Path()
    chosen: Collection[int] = ()
    whole: bool = False  # every sample is chosen

    def among(self, batch: Batch) -> dict[int, int]:
        """The chosen samples, each with its first row."""
        indices = batch["index"].tolist() if self.chosen else []
        return {index: indices.index(index) for index in indices if index in self.chosen}

    def write(self, name: str, content: bytes) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(self.folder / name, content, durable=False)

    def show(self, index: int, name: str, pixels: Pixels) -> None:
        stem = re.sub(r"[^\w.+-]+", "-", Path(name).stem)[:60]
        self.write(f"{index:06}-{stem}".rstrip("-") + ".jpg", simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 90))


def colour_of(label: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep neighbouring labels far apart in hue."""
    parts = colorsys.hsv_to_rgb(label * 0.618 % 1, (0.85, 0.55)[label // 2 % 2], (1, 0.8, 0.6)[label % 3])
    return tuple(round(255 * part) for part in parts)


def enlarged(pixels: Pixels) -> Pixels:
    """A copy that is large enough to write on."""
    times = -(-LEAST_SIDE // min(pixels.shape[:2]))
    return pixels.repeat(times, 0).repeat(times, 1)


def caption(pixels: Pixels, text: str, left: int, top: int, colour: tuple[int, ...]) -> int:
    """In place. Returns its width."""
    font, text = cv2.FONT_HERSHEY_SIMPLEX, text.encode("ascii", "replace").decode()
    (width, height), below = cv2.getTextSize(text, font, 0.4, 1)
    left, top = max(0, min(left, pixels.shape[1] - width - 4)), max(0, top)
    cv2.rectangle(pixels, (left, top), (left + width + 3, top + height + below + 2), colour, -1)
    ink = (0, 0, 0) if np.dot(colour, (0.3, 0.6, 0.1)) > 120 else (255, 255, 255)
    cv2.putText(pixels, text, (left + 2, top + height + 2), font, 0.4, ink, 1, cv2.LINE_AA)
    return width + 4

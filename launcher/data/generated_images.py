"""Synthetic JPEGs, for the demo and for trial runs: five patterns, in warm or cool colours, under noise."""

import numpy as np
import simplejpeg

PATTERNS = {
    "rows": lambda x, y: np.sin(y) + 0 * x,
    "columns": lambda x, y: np.sin(x) + 0 * y,
    "checks": lambda x, y: np.sign(np.sin(x) * np.sin(y)),
    "dots": lambda x, y: np.where(np.sin(x) + np.sin(y) > 1.2, 1.0, -1.0),
    "plain": lambda x, y: 0 * (x + y),
}
TINTS = {"warm": (170, 115, 85), "cool": (85, 115, 170)}
CLASSES = [f"{tint}-{pattern}" for tint in TINTS for pattern in PATTERNS]
SIZES = {"train": 2000, "val": 200}  # The number of images in each split.


class GeneratedImages:
    """Labelled JPEGs that are computed from their split and index, so every node has the same ones without a file."""

    def __init__(self, split: str) -> None:
        self._split = split
        self.labels = np.arange(SIZES[split], dtype=np.int32) % len(CLASSES)

    def name(self, index: int) -> str:
        return f"generated {self._split} image {index}"

    def read(self, index: int) -> bytes:
        random = np.random.default_rng([list(SIZES).index(self._split), index])
        tint, pattern = CLASSES[self.labels[index]].split("-")
        height, width = random.integers(72, 112, 2)
        y, x = np.ogrid[:height, :width]
        frequency, phase = random.uniform(0.3, 0.5), random.uniform(0, 7, 2)
        texture = PATTERNS[pattern](x * frequency + phase[0], y * frequency + phase[1])
        colour = np.add(TINTS[tint], random.uniform(-30, 30, 3))
        grey = texture * random.uniform(20, 60) + random.uniform(-40, 40, texture.shape)
        return simplejpeg.encode_jpeg(np.clip(colour + grey[..., None], 0, 255).astype(np.uint8), quality=85)

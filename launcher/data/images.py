"""Whole batches of labelled images, as uint8."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from launcher.data import crops
from launcher.data.decode import Encoded
from launcher.data.draws import uniforms
from launcher.data.loader import Loaded
from launcher.data.sampler import Order
from launcher.data.source import Source

NO_LABEL = -100  # what torch's cross entropy ignores
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)  # Pillow raises all four


@dataclass(frozen=True)
class TrainingImages:
    """An unreadable image is replaced by the next readable one, with that one's label."""

    source: Source
    max_unreadable: int

    def __len__(self) -> int:
        return len(self.source.labels)

    def __getitem__(self, order: Order) -> Loaded:
        images = np.zeros((len(order.indices), order.size, order.size, 3), np.uint8)
        labels = np.full(len(images), NO_LABEL, np.int64)
        unreadable: dict[str, str] = {}
        for row, draws in enumerate(uniforms(order.keys, crops.DRAWS).tolist()):
            for ahead in range(len(self)):
                index = (int(order.indices[row]) + ahead) % len(self)
                try:
                    crops.random_crop(Encoded(self.source.read(index)), draws, images[row])
                except UNREADABLE as error:
                    unreadable[self.source.name(index)] = _reason(error)
                    if len(unreadable) <= self.max_unreadable:
                        continue
                else:
                    labels[row] = self.source.labels[index]
                break
        return Loaded({"image": torch.from_numpy(images), "label": torch.from_numpy(labels)}, unreadable)


@dataclass(frozen=True)
class ValidationImages:
    """An unreadable image is replaced by a blank that counts as a miss: any other would be counted twice."""

    source: Source
    short_side: int

    def __len__(self) -> int:
        return len(self.source.labels)

    def __getitem__(self, order: Order) -> Loaded:
        images = np.zeros((len(order.indices), order.size, order.size, 3), np.uint8)
        labels = self.source.labels[order.indices].astype(np.int64)
        unreadable = {}
        for row, index in enumerate(order.indices.tolist()):
            try:
                crops.centre_crop(Encoded(self.source.read(index)), self.short_side, images[row])
            except UNREADABLE as error:
                unreadable[self.source.name(index)], labels[row] = _reason(error), NO_LABEL
        return Loaded({"image": torch.from_numpy(images), "label": torch.from_numpy(labels)}, unreadable)


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)

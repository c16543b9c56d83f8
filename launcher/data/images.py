"""Whole batches of labelled images, as uint8."""

from dataclasses import dataclass

import numpy as np

from launcher.data import crops, device_decoding
from launcher.data.decode import UNREADABLE, Encoded, Pixels, why_unreadable
from launcher.data.draws import uniforms
from launcher.data.loader import Filled
from launcher.data.sampler import Order
from launcher.data.source import Source

NO_LABEL = -100  # what torch's cross entropy ignores


@dataclass(frozen=True)
class TrainingImages:
    """An unreadable image is replaced by the next readable one, with that one's label."""

    source: Source
    max_unreadable: int
    decode_on_device: bool = False

    def __len__(self) -> int:
        return len(self.source.labels)

    def fill(self, order: Order, images: Pixels) -> Filled:
        labels = np.full(len(images), NO_LABEL, np.int64)
        filled = Filled({"label": labels}, {}, {})
        rows = zip(order.indices.tolist(), uniforms(order.keys, crops.DRAWS).tolist(), strict=True)
        for row, (first, draws) in enumerate(rows):
            for ahead in range(len(self)):
                index = (first + ahead) % len(self)
                try:
                    content = self.source.read(index)
                    if self.decode_on_device and (left := device_decoding.leave(content, draws, images[row])):
                        filled.undecoded[row] = left
                    else:
                        crops.random_crop(Encoded(content), draws, images[row])
                except UNREADABLE as error:
                    filled.unreadable[self.source.name(index)] = why_unreadable(error)
                    if len(filled.unreadable) <= self.max_unreadable:
                        continue
                else:
                    labels[row] = self.source.labels[index]
                break
        return filled


@dataclass(frozen=True)
class ValidationImages:
    """An unreadable image is replaced by a blank that counts as a miss: any other would be counted twice."""

    source: Source
    short_side: int

    def __len__(self) -> int:
        return len(self.source.labels)

    def fill(self, order: Order, images: Pixels) -> Filled:
        labels = self.source.labels[order.indices].astype(np.int64)
        unreadable = {}
        for row, index in enumerate(order.indices.tolist()):
            try:
                crops.centre_crop(Encoded(self.source.read(index)), self.short_side, images[row])
            except UNREADABLE as error:
                unreadable[self.source.name(index)], labels[row], images[row] = why_unreadable(error), NO_LABEL, 0
        return Filled({"label": labels}, unreadable, {})

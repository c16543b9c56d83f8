"""Whole batches of labelled images, as uint8."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from launcher.data import crops, gpu_decoder
from launcher.data.decode import UNREADABLE, Encoded, Pixels, why_unreadable
from launcher.data.draws import uniforms
from launcher.data.folder import Source
from launcher.data.loader import Dataset, HostBatch
from launcher.data.sampler import BatchRequest
from launcher.data.substitutes import Substitutes

NO_LABEL = -100  # what torch's cross entropy ignores


@dataclass(frozen=True)
class TrainingImages(Dataset):
    """An unreadable image is replaced by the next readable one, with that one's label."""

    source: Source
    max_unreadable: int
    decode_on_device: bool = False
    augment: Callable[[Pixels, int], None] | None = None

    def __len__(self) -> int:
        return len(self.source.labels)

    def fill(self, order: BatchRequest, images: Pixels) -> HostBatch:
        labels = np.full(len(images), NO_LABEL, np.int64)
        filled = HostBatch({"label": labels}, {}, {})
        stand_ins = Substitutes(self.source.name, len(self), self.max_unreadable, filled.unreadable)

        def crop(row: int, draws: list[float], index: int) -> None:
            content = self.source.read(index)
            if self.decode_on_device and (left := gpu_decoder.leave(content, draws, images[row])):
                filled.undecoded[row] = left
            else:
                crops.random_crop(Encoded(content), draws, images[row])
            labels[row] = self.source.labels[index]
            if self.augment:
                self.augment(images[row], int(order.keys[row]))

        for row, draws in enumerate(uniforms(order.keys, crops.DRAWS).tolist()):
            stand_ins.load(int(order.indices[row]), partial(crop, row, draws))
        return filled


@dataclass(frozen=True)
class ValidationImages(Dataset):
    """An unreadable image is replaced by a blank that counts as a miss: any other would be counted twice."""

    source: Source
    short_side: int
    views: int = 1  # the centre, and then the four corners

    def __len__(self) -> int:
        return len(self.source.labels)

    def fill(self, order: BatchRequest, images: Pixels) -> HostBatch:
        labels = self.source.labels[order.indices].astype(np.int64)
        unreadable = {}
        for row in range(0, len(images), self.views):
            index, rows = int(order.indices[row]), slice(row, row + self.views)
            try:
                crops.fixed_crops(Encoded(self.source.read(index)), self.short_side, images[rows])
            except UNREADABLE as error:
                unreadable[self.source.name(index)], labels[rows], images[rows] = why_unreadable(error), NO_LABEL, 0
        return HostBatch({"label": labels, "index": order.indices}, unreadable, {})

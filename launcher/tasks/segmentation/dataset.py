"""Whole batches of images with a label for each pixel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from launcher.data.decode import UNREADABLE, Pixels, why_unreadable
from launcher.data.draws import uniforms
from launcher.data.loader import Dataset, HostBatch
from launcher.data.sampler import BatchRequest
from launcher.data.substitutes import Substitutes
from launcher.data.windows import Window, between, blank
from launcher.spec.options.training import Data
from launcher.spec.tasks.segmentation import SegmentationOptions
from launcher.tasks.segmentation.mask_folders import IGNORED, Labelling, Masked, read_pair


@dataclass(frozen=True)
class TrainingMasks(Dataset):
    """What a small image leaves of the crop is blank, and ignored."""

    source: Masked
    labelling: Labelling
    options: SegmentationOptions
    data: Data
    augment: Callable[[Pixels, int], None] | None = None

    def __len__(self) -> int:
        return len(self.source)

    def fill(self, order: BatchRequest, images: Pixels) -> HostBatch:
        masks = np.full(images.shape[:3], IGNORED, np.int16)
        stand_ins = Substitutes(self.source.images.name, len(self), self.data.max_unreadable, {})
        blank(images, self.data.mean)

        def paste(row: int, draws: list[float], index: int) -> None:
            zoom, mirror, *at = draws
            pixels, mask = read_pair(self.source, index)
            scale = between(self.options.zoom, zoom) * (self.data.val_resize or min(mask.shape)) / min(mask.shape)
            area = (0, 0, order.size, order.size)
            window = Window.placed(mask.shape[::-1], (scale, scale), area, at, mirror < self.options.mirror)
            window.part_of(masks[row])[:], part = self.labelling(window.cut(mask, labels=True)), window.cut(pixels)
            if self.augment:
                self.augment(part, int(order.keys[row]))
            window.part_of(images[row])[:] = part

        for row, draws in enumerate(uniforms(order.keys, 4).tolist()):
            stand_ins.load(int(order.indices[row]), partial(paste, row, draws))
        return HostBatch({"mask": masks}, stand_ins.unreadable, {})


@dataclass(frozen=True)
class ValidationMasks(Dataset):
    """One at a time, since they differ in size. The mask always keeps its own; an unreadable pair has none."""

    source: Masked
    labelling: Labelling
    short_side: int | None
    most = 1
    stack = (0,)

    def __len__(self) -> int:
        return len(self.source)

    def fill(self, order: BatchRequest, images: Pixels) -> HostBatch:
        [index] = order.indices.tolist()
        try:
            pixels, mask = read_pair(self.source, index)
            labels = self.labelling(mask)
        except UNREADABLE as error:
            return HostBatch({"index": order.indices}, {self.source.images.name(index): why_unreadable(error)}, {})
        height, width = (round(side * (self.short_side or min(mask.shape)) / min(mask.shape)) for side in mask.shape)
        resized = np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))
        return HostBatch({"index": order.indices, "pixels": resized[None], "mask": labels[None]}, {}, {})

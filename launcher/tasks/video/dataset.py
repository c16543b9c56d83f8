"""Whole batches of labelled clips, as uint8: (batch, frames, height, width, colour)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from launcher.data.decode import UNREADABLE, Pixels, why_unreadable
from launcher.data.draws import uniforms
from launcher.data.loader import Dataset, HostBatch
from launcher.data.sampler import BatchRequest
from launcher.data.substitutes import Substitutes
from launcher.spec.options.training import Data
from launcher.spec.tasks.video import VideoOptions
from launcher.tasks.classification.dataset import NO_LABEL
from launcher.tasks.video.decoder import Video, av, frames_at


class VideoSource(Protocol):
    labels: NDArray[np.int32]
    seconds: NDArray[np.float64]

    def name(self, index: int) -> str: ...

    def video(self, index: int) -> Video: ...


class _Clips(Dataset):
    def __init__(self, source: VideoSource, options: VideoOptions, data: Data) -> None:
        self.source, self.stack = source, (options.frames,)
        self._options, self._data = options, data

    def _cut(self, index: int, starts: Sequence[float], at: Sequence[float], clips: Pixels) -> None:
        """`starts` and `at` run from 0 to 1: along the time that a clip leaves, and the rows and columns."""
        options, seconds, size = self._options, float(self.source.seconds[index]), clips.shape[2]
        spare = max(0, seconds - options.frames / options.frame_rate)
        times = np.add.outer(np.multiply(starts, spare), np.arange(options.frames) / options.frame_rate).ravel()
        rising, outs = np.argsort(times, kind="stable"), clips.reshape(-1, size, size, 3)
        side, scaler, last = (
            round(self._data.short_side * size / self._data.image_size),
            av.video.reformatter.VideoReformatter(),
            None,
        )
        for place, frame in zip(
            rising, frames_at(self.source.video(index), times[rising].tolist(), seconds), strict=True
        ):
            if frame is not last:
                shape = (frame.height, frame.width) if options.keep_aspect else (3, 4)
                height, width = (round(side * own / min(shape)) for own in shape)
                top, left = round(at[0] * (height - size)), round(at[1] * (width - size))
                pixels, last = scaler.reformat(frame, width, height, "rgb24").to_ndarray(), frame
            outs[place] = pixels[top : top + size, left : left + size]


class TrainingClips(_Clips):
    """An epoch has each video `train_clips` times."""

    augment: Callable[[Pixels, int], None] | None = None

    def __len__(self) -> int:
        return len(self.source.labels) * self._options.train_clips

    def fill(self, order: BatchRequest, images: Pixels) -> HostBatch:
        labels, videos = np.full(len(images), NO_LABEL, np.int64), len(self.source.labels)
        stand_ins = Substitutes(self.source.name, videos, self._data.max_unreadable, {})

        def cut(row: int, draws: list[float], index: int) -> None:
            start, mirror, *at = draws
            self._cut(index, [start], at, images[row : row + 1])
            labels[row] = self.source.labels[index]
            for frame in images[row]:
                if mirror < self._options.mirror:
                    cv2.flip(frame, 1, dst=frame)
                if self.augment:
                    self.augment(frame, int(order.keys[row]))  # with one key, all frames change alike

        for row, draws in enumerate(uniforms(order.keys, 4).tolist()):
            stand_ins.load(int(order.indices[row]) % videos, partial(cut, row, draws))
        return HostBatch({"label": labels}, stand_ins.unreadable, {})


class ValidationClips(_Clips):
    """A video's clips come from one pass over it. One that cannot be read counts as a miss."""

    def __init__(self, source: VideoSource, options: VideoOptions, data: Data) -> None:
        super().__init__(source, options, data)
        self.views = options.val_clips

    def __len__(self) -> int:
        return len(self.source.labels)

    def fill(self, order: BatchRequest, images: Pixels) -> HostBatch:
        labels, unreadable = self.source.labels[order.indices].astype(np.int64), {}
        starts = np.linspace(0, 1, self.views).tolist() if self.views > 1 else [0.5]
        for row in range(0, len(images), self.views):
            index, rows = int(order.indices[row]), slice(row, row + self.views)
            try:
                self._cut(index, starts, (0.5, 0.5), images[rows])
            except UNREADABLE as error:
                unreadable[self.source.name(index)], labels[rows], images[rows] = why_unreadable(error), NO_LABEL, 0
        return HostBatch({"label": labels, "index": order.indices}, unreadable, {})

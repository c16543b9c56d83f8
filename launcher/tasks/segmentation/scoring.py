"""One confusion matrix, summed over the ranks."""

import io
from pathlib import PurePath

import numpy as np
import torch
from PIL import Image
from torch import nn

from launcher.data.decode import Encoded
from launcher.data.folder import FolderFiles
from launcher.data.normalize import Normalize
from launcher.runs.metrics import OF_CLASS
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.learner import Batch
from launcher.spec.job import Job
from launcher.tasks.prediction_writer import PredictionWriter, caption, colour_of, enlarged
from launcher.tasks.segmentation.inference import probabilities
from launcher.tasks.segmentation.mask_folders import IGNORED, Masked

PALETTE = np.array([colour_of(label) for label in range(256)], np.uint8)
NAMED_FROM = 0.005  # of the pixels, for a place in the legend


class Confusion:
    def __init__(
        self,
        source: Masked,
        classes: list[str],
        job: Job,
        normalize: Normalize,
        prediction_writer: PredictionWriter,
        device: torch.device,
    ) -> None:
        self._source, self._classes, self._normalize, self._prediction_writer = (
            source,
            classes,
            normalize,
            prediction_writer,
        )
        self._options, self._side = job.task_options, job.data.image_size
        self._counts = torch.zeros(len(classes), len(classes), dtype=torch.int64, device=device)  # truth by guess
        self._sums = torch.zeros(2, dtype=torch.float64, device=device)  # samples, and the pixels' losses

    def update(self, model: nn.Module, batch: Batch) -> None:
        self._sums[0] += 1
        if "mask" not in batch:
            return
        mask, image = batch["mask"][0].long(), self._normalize(batch["pixels"])
        [chances] = probabilities(model, image, mask.shape, self._side, self._options)
        labelled, guess = mask != IGNORED, chances.max(0).indices
        pairs = (mask * len(self._classes) + guess)[labelled]
        self._counts += torch.bincount(pairs, minlength=self._counts.numel()).view_as(self._counts)
        of_truth = chances.gather(0, mask.clamp(min=0)[None])[0][labelled]
        self._sums[1] -= of_truth.clamp(min=torch.finfo(of_truth.dtype).tiny).log().sum(dtype=torch.float64)
        for index in self._prediction_writer.among(batch):
            self._draw(index, guess.byte().cpu().numpy())

    def result(self, backend: Backend) -> dict[str, float]:
        counts, (samples, loss) = backend.sum(self._counts).double(), backend.sum(self._sums)
        right = counts.diagonal()
        # A class that is neither present nor predicted has no IoU, and an ignored one has none in any case.
        ious = 100 * right / (counts.sum(0) + counts.sum(1) - right)
        ious[[label for label in self._options.ignore if label < len(ious)]] = torch.nan
        return {
            "loss": (loss / counts.sum()).item(),
            "miou": ious.nanmean().nan_to_num().item(),
            "pixel_accuracy": (100 * right.sum() / counts.sum()).item(),
            "samples": round(samples.item()),
            **{OF_CLASS + name: iou for name, iou in zip(self._classes, ious.tolist(), strict=True)},
        }

    def _draw(self, index: int, guess: np.ndarray) -> None:
        images = self._source.images
        name = PurePath(images.relative(index).partition("/")[2] if isinstance(images, FolderFiles) else str(index))
        (labels := Image.fromarray(guess)).putpalette(PALETTE.tobytes())
        labels.save(content := io.BytesIO(), "PNG")
        self._prediction_writer.write(f"masks/{name.with_suffix('.png')}", content.getvalue())
        pixels, left, top = (
            enlarged(Encoded(images.read(index)).turned_to_fit(guess.shape) // 2 + PALETTE[guess] // 2),
            0,
            0,
        )
        for label in np.flatnonzero(np.bincount(guess.ravel()) >= NAMED_FROM * guess.size).tolist():
            if left + 8 * len(self._classes[label]) > pixels.shape[1]:
                left, top = 0, top + 16
            left += caption(pixels, self._classes[label], left, top, colour_of(label))
        self._prediction_writer.show(index, images.name(index), pixels)

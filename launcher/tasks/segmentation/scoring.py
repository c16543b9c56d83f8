"""Scoring a segmentation model from one confusion matrix, which is summed over the ranks."""

import io
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import torch
from PIL import Image
from torch import nn

from launcher.data.decoder import EncodedImage
from launcher.data.folder import FolderFiles
from launcher.data.normalization import Normalize
from launcher.runs.metrics import CLASS_SCORE_PREFIX
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.learner import Batch
from launcher.spec.job import Job
from launcher.tasks.prediction_writer import PredictionWriter, draw_caption, enlarge_for_captions, label_colour
from launcher.tasks.segmentation.inference import predict_probabilities
from launcher.tasks.segmentation.mask_folders import IGNORED, MaskedImages

PALETTE = np.array([label_colour(label) for label in range(256)], np.uint8)
MIN_LEGEND_SHARE = 0.005  # A picture's legend names the classes that have at least this share of the pixels.


@dataclass
class IouEvaluator:
    """Measures the loss and, in percent, each class's IoU, the mean IoU and the pixel accuracy."""

    source: MaskedImages
    classes: list[str]
    job: Job
    normalize: Normalize
    writer: PredictionWriter
    device: torch.device

    def __post_init__(self) -> None:
        # The numbers of pixels, with a row for each true class and a column for each predicted class.
        self._confusion = torch.zeros(len(self.classes), len(self.classes), dtype=torch.int64, device=self.device)
        # The number of samples, and the sum of the pixels' losses.
        self._sums = torch.zeros(2, dtype=torch.float64, device=self.device)

    def update(self, model: nn.Module, batch: Batch) -> None:
        self._sums[0] += 1
        if "mask" not in batch:  # The image or its mask is unreadable.
            return
        mask, image, job = batch["mask"][0].long(), self.normalize(batch["pixels"]), self.job
        [probabilities] = predict_probabilities(model, image, mask.shape, job.data.image_size, job.task_options)
        labelled, predicted = mask != IGNORED, probabilities.max(0).indices
        cells = (mask * len(self.classes) + predicted)[labelled]
        self._confusion += torch.bincount(cells, minlength=self._confusion.numel()).view_as(self._confusion)
        likelihoods = probabilities.gather(0, mask.clamp(min=0)[None])[0][labelled]
        self._sums[1] -= likelihoods.clamp(min=torch.finfo(likelihoods.dtype).tiny).log().sum(dtype=torch.float64)
        for index in self.writer.chosen_rows(batch):
            self._save_prediction(index, predicted.byte().cpu().numpy())

    def result(self, backend: Backend) -> dict[str, float]:
        confusion = backend.sum(self._confusion).double()
        samples, loss = backend.sum(self._sums)
        correct = confusion.diagonal()
        # The IoU is NaN, and left out of the mean, for a class that is ignored or is neither present nor predicted.
        ious = 100 * correct / (confusion.sum(0) + confusion.sum(1) - correct)
        ious[[label for label in self.job.task_options.ignore if label < len(ious)]] = torch.nan
        return {
            "loss": (loss / confusion.sum()).item(),
            "miou": ious.nanmean().nan_to_num().item(),
            "pixel_accuracy": (100 * correct.sum() / confusion.sum()).item(),
            "samples": round(samples.item()),
            **{CLASS_SCORE_PREFIX + name: iou for name, iou in zip(self.classes, ious.tolist(), strict=True)},
        }

    def _save_prediction(self, index: int, predicted: np.ndarray) -> None:
        """Save the `predicted` labels as a palette PNG, and as colours over the image `index` with a legend."""
        images = self.source.images
        name = PurePath(
            images.relative_path(index).partition("/")[2] if isinstance(images, FolderFiles) else str(index)
        )
        (mask := Image.fromarray(predicted)).putpalette(PALETTE.tobytes())
        mask.save(content := io.BytesIO(), "PNG")
        self.writer.write_file(f"masks/{name.with_suffix('.png')}", content.getvalue())
        photo = EncodedImage(images.read(index)).pixels_for_annotation(predicted.shape)
        pixels = enlarge_for_captions(photo // 2 + PALETTE[predicted] // 2)
        left, top = 0, 0
        for label in np.flatnonzero(np.bincount(predicted.ravel()) >= MIN_LEGEND_SHARE * predicted.size).tolist():
            if left + 8 * len(self.classes[label]) > pixels.shape[1]:  # A character is about 8 pixels wide.
                left, top = 0, top + 16
            left += draw_caption(pixels, self.classes[label], left, top, label_colour(label))
        self.writer.write_picture(index, images.name(index), pixels)

"""Image classification."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from launcher.data import generated
from launcher.data.folder import class_folders, list_classes
from launcher.data.loader import Dataset
from launcher.data.pack.reader import PackedImages
from launcher.models.build import CLASSIFIER, build_model, published_weights
from launcher.runtime.distributed.parallel_map import ParallelMap
from launcher.runtime.hooks.hook import Hook
from launcher.runtime.learner import Batch
from launcher.spec.job import Job
from launcher.spec.options.training import GENERATED, Data
from launcher.spec.pack import Pack, is_pack, open_pack
from launcher.tasks.classification.accuracy import Accuracy
from launcher.tasks.classification.dataset import TrainingImages, ValidationImages
from launcher.tasks.classification.mixup import Mixing
from launcher.tasks.prediction_writer import PredictionWriter
from launcher.tasks.task import DataFacts, Notice, ScanResult, Task, listed_classes

CROPS = 5
AUXILIARY_WEIGHT = 0.3  # of the side heads that GoogLeNet and Inception have while they train


class Classification(Task):
    score = "top1"
    family = CLASSIFIER

    def __init__(self, job: Job, facts: DataFacts, device: torch.device) -> None:
        super().__init__(job, facts, device)
        self.outputs, self._mixing = len(self._classes), Mixing(job.augment, job.train.seed)

    @staticmethod
    def scan_data(
        job: Job, splits: tuple[str, ...], known: DataFacts | None, notice: Notice, parallel_map: ParallelMap
    ) -> ScanResult:
        data, root = job.data, Path(str(job.data.root))
        if data.root == GENERATED:
            notice("The data is generated: JPEGs of ten made-up patterns, not photos.")
            return {"classes": generated.CLASSES}, {split: generated.GeneratedImages(split) for split in splits}
        pack = open_pack(root, splits) if is_pack(root) else None
        classes, listed_in = classes_of(data, known, pack)
        if pack:
            return {"classes": classes}, {s: PackedImages(root, pack.splits[s], classes, listed_in) for s in splits}
        return {"classes": classes}, {split: list_classes(root / split, classes, listed_in, notice) for split in splits}

    def dataset(self, split: str, source: Any) -> Dataset:
        data = self._job.data
        if split == "val":
            return ValidationImages(source, data.short_side, CROPS if data.ten_crop else 1)
        on_device = data.decode == "gpu" and self._device.type == "cuda"
        return TrainingImages(source, data.max_unreadable, on_device, self._augmentation())

    def model(self) -> nn.Module:
        return build_model(self._job.model.name, self.outputs, self._job.model.args, self.family)

    def pretrained_weights(self, model: nn.Module) -> dict[str, torch.Tensor]:
        return published_weights(self._job.model.name, self._job.model.args, self.family)

    def hooks(self, steps_per_epoch: int) -> dict[str, Hook]:
        augment = self._job.augment
        self._mixing.until = (self._job.train.epochs - augment.mix_off_epochs) * steps_per_epoch
        return {"mixing": self._mixing} if augment.mixup or augment.cutmix else {}

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        (images, share), labels = self._mixing(self._normalize(batch["image"])), batch["label"]

        def of_head(logits: torch.Tensor) -> torch.Tensor:
            against = partial(functional.cross_entropy, logits.float(), label_smoothing=self._job.train.label_smoothing)
            return against(labels) if share == 1 else torch.lerp(against(labels.roll(1)), against(labels), share)

        output = model(images)
        main, *auxiliary = (of_head(h) for h in (output if isinstance(output, tuple) else [output]) if h is not None)
        return sum((AUXILIARY_WEIGHT * loss for loss in auxiliary), main)

    def evaluator(self, dataset: Any, prediction_writer: PredictionWriter) -> Accuracy:
        name, mirrored = dataset.source.name, self._job.data.ten_crop
        return Accuracy(self._normalize, self._device, self._classes, name, prediction_writer, dataset.views, mirrored)


def classes_of(data: Data, known: DataFacts | None, pack: Pack | None = None) -> tuple[list[str], str]:
    """The classes in label order, and where they come from."""
    if listed := listed_classes(data, known):
        return listed
    if pack:
        return (pack.splits.get("train") or pack.splits["val"]).classes, str(data.root)
    train = Path(str(data.root), "train")
    folder = train if train.is_dir() else train.with_name("val")
    return class_folders(folder), str(folder)

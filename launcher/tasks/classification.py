"""Image classification."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional

from launcher.data import generated
from launcher.data.folder import class_folders, list_images
from launcher.data.images import NO_LABEL, TrainingImages, ValidationImages
from launcher.data.loader import Dataset
from launcher.data.normalize import Normalize
from launcher.data.packed import PackedImages
from launcher.data.source import Source
from launcher.models.build import build_classifier, pretrained_classifier
from launcher.runtime.backend import Backend
from launcher.runtime.hooks import Hook
from launcher.runtime.learner import Batch
from launcher.spec.class_file import read_classes
from launcher.spec.job import Job
from launcher.spec.pack import Pack, is_pack, open_pack
from launcher.spec.training import GENERATED, Data
from launcher.tasks.mixing import Mixing
from launcher.tasks.task import Facts

CROPS = 5
AUXILIARY_WEIGHT = 0.3  # of the side heads that GoogLeNet and Inception have while they train


class Classification:
    score: ClassVar[str] = "top1"

    def __init__(self, job: Job, facts: Facts, device: torch.device) -> None:
        self.outputs = len(facts["classes"])
        self._model, self._data, self._device = job.model, job.data, device
        self._normalize = Normalize(job.data.mean, job.data.std, job.train.channels_last, device)
        self._train, self._augment, self._mixing = job.train, job.augment, Mixing(job.augment, job.train.seed)

    @staticmethod
    def survey(
        job: Job, splits: tuple[str, ...], known: Facts | None, notice: Callable[[str], None]
    ) -> tuple[Facts, dict[str, Source]]:
        data, root = job.data, Path(str(job.data.root))
        if data.root == GENERATED:
            notice("The data is generated: JPEGs of ten made-up patterns, not photos.")
            return {"classes": generated.CLASSES}, {split: generated.GeneratedImages(split) for split in splits}
        pack = open_pack(root, splits) if is_pack(root) else None
        classes, listed_in = _classes(data, known, pack)
        if pack:
            return {"classes": classes}, {s: PackedImages(root, pack.splits[s], classes, listed_in) for s in splits}
        return {"classes": classes}, {split: list_images(root / split, classes, listed_in, notice) for split in splits}

    def dataset(self, split: str, source: Source) -> Dataset:
        data = self._data
        if split == "val":
            return ValidationImages(source, data.short_side, CROPS if data.ten_crop else 1)
        augment = None
        if self._augment.changes_pixels:
            from launcher.data.augment import Augmentation  # torchvision takes a second to import

            augment = Augmentation(self._augment, data.mean)
        on_device = data.decode == "gpu" and self._device.type == "cuda"
        return TrainingImages(source, data.max_unreadable, on_device, augment)

    def model(self) -> nn.Module:
        return build_classifier(self._model.name, self.outputs, self._model.args)

    def pretrained_weights(self) -> dict[str, torch.Tensor]:
        return pretrained_classifier(self._model.name, self._model.args)

    def example_input(self) -> torch.Tensor:
        return torch.zeros(2, 3, self._data.image_size, self._data.image_size)

    def hooks(self, steps_per_epoch: int) -> dict[str, Hook]:
        self._mixing.until = (self._train.epochs - self._augment.mix_off_epochs) * steps_per_epoch
        return {"mixing": self._mixing} if self._augment.mixup or self._augment.cutmix else {}

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        (images, share), labels = self._mixing(self._normalize(batch["image"])), batch["label"]

        def of_head(logits: torch.Tensor) -> torch.Tensor:
            against = partial(functional.cross_entropy, logits.float(), label_smoothing=self._train.label_smoothing)
            return against(labels) if share == 1 else torch.lerp(against(labels.roll(1)), against(labels), share)

        output = model(images)
        main, *auxiliary = (of_head(h) for h in (output if isinstance(output, tuple) else [output]) if h is not None)
        return sum((AUXILIARY_WEIGHT * loss for loss in auxiliary), main)

    def evaluator(self) -> "Accuracy":
        return Accuracy(self._normalize, self._data.ten_crop, self._device)


def _classes(data: Data, known: Facts | None, pack: Pack | None) -> tuple[list[str], str]:
    """The classes in label order, and where they come from."""
    if data.classes:
        return read_classes(Path(data.classes)), data.classes
    if known:
        return known["classes"], "the checkpoint"
    if pack:
        return (pack.splits.get("train") or pack.splits["val"]).classes, str(data.root)
    train = Path(str(data.root), "train")
    folder = train if train.is_dir() else train.with_name("val")
    return class_folders(folder), str(folder)


class Accuracy:
    def __init__(self, normalize: Normalize, ten_crop: bool, device: torch.device) -> None:
        self._normalize, self._ten_crop = normalize, ten_crop
        self._sums = torch.zeros(5, dtype=torch.float64, device=device)

    def update(self, model: nn.Module, batch: Batch) -> None:
        labels, logits = batch["label"], model(self._normalize(batch["image"])).float()
        if self._ten_crop:
            mirrored = model(self._normalize(batch["image"].flip(2))).float()
            views = torch.cat([side.log_softmax(1).unflatten(0, (-1, CROPS)) for side in (logits, mirrored)], 1)
            labels, logits = labels[::CROPS], views.logsumexp(1)
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        hits &= logits.isfinite().all(1, keepdim=True)  # NaNs have an order too, but it is no prediction
        losses = functional.cross_entropy(logits, labels, reduction="none")
        rows = (torch.ones_like(losses), labels != NO_LABEL, losses, hits[:, 0], hits.any(1))
        self._sums += torch.stack([row.double() for row in rows]).sum(1)

    def result(self, backend: Backend) -> dict[str, float]:
        samples, readable, loss, top1, top5 = backend.sum(self._sums).tolist()
        return {
            "loss": loss / readable if readable else float("nan"),
            "top1": 100 * top1 / samples,
            "top5": 100 * top5 / samples,
            "samples": round(samples),
        }

"""Image classification."""

from collections.abc import Callable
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
from launcher.runtime.learner import Batch
from launcher.spec.class_file import read_classes
from launcher.spec.job import Job
from launcher.spec.pack import Pack, is_pack, open_pack
from launcher.spec.training import GENERATED, Data
from launcher.tasks.task import Facts

AUXILIARY_WEIGHT = 0.3  # of the side heads that GoogLeNet and Inception have while they train


class Classification:
    score: ClassVar[str] = "top1"

    def __init__(self, job: Job, facts: Facts, device: torch.device) -> None:
        self.outputs = len(facts["classes"])
        self._model, self._data, self._device = job.model, job.data, device
        self._normalize = Normalize(job.data.mean, job.data.std, job.train.channels_last, device)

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
            return ValidationImages(source, data.short_side)
        return TrainingImages(source, data.max_unreadable, data.decode == "gpu" and self._device.type == "cuda")

    def model(self) -> nn.Module:
        return build_classifier(self._model.name, self.outputs, self._model.args)

    def pretrained_weights(self) -> dict[str, torch.Tensor]:
        return pretrained_classifier(self._model.name, self._model.args)

    def example_input(self) -> torch.Tensor:
        return torch.zeros(2, 3, self._data.image_size, self._data.image_size)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        output = model(self._normalize(batch["image"]))
        heads = [head for head in output if head is not None] if isinstance(output, tuple) else [output]
        main, *auxiliary = (functional.cross_entropy(head.float(), batch["label"]) for head in heads)
        return sum((AUXILIARY_WEIGHT * loss for loss in auxiliary), main)

    def evaluator(self) -> "Accuracy":
        return Accuracy(self._normalize, self._device)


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
    def __init__(self, normalize: Normalize, device: torch.device) -> None:
        self._normalize = normalize
        self._sums = torch.zeros(5, dtype=torch.float64, device=device)

    def update(self, model: nn.Module, batch: Batch) -> None:
        labels = batch["label"]
        logits = model(self._normalize(batch["image"])).float()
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

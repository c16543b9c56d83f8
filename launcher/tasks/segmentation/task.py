"""The parts of segmentation, for the trainer."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from launcher.data import generated_scenes
from launcher.data.generated_scenes import GeneratedScenes
from launcher.data.loader import Dataset
from launcher.errors import RequestError
from launcher.models.build import build_model, published_weights
from launcher.models.patterns import heads_beyond
from launcher.runtime.distributed.parallel_map import ParallelMap
from launcher.runtime.learner import Batch
from launcher.spec.job import Job
from launcher.spec.options.training import GENERATED
from launcher.tasks.prediction_writer import PredictionWriter
from launcher.tasks.segmentation import mask_folders
from launcher.tasks.segmentation.dataset import TrainingMasks, ValidationMasks
from launcher.tasks.segmentation.inference import Logits, resized
from launcher.tasks.segmentation.mask_folders import IGNORED, Labelling, Masked
from launcher.tasks.segmentation.scoring import Confusion
from launcher.tasks.task import DataFacts, Notice, ScanResult, Task, listed_classes

FAMILY = "segmentation model"
WEIGHTS = {"out": 1.0, "aux": 0.5}


class Segmentation(Task):
    score = "miou"
    any_size = True

    def __init__(self, job: Job, facts: DataFacts, device: torch.device) -> None:
        super().__init__(job, facts, device)
        self.outputs = len(self._classes)
        self.heads = partial(heads_beyond, "backbone", outputs=self.outputs)

    @staticmethod
    def scan_data(
        job: Job, splits: tuple[str, ...], known: DataFacts | None, notice: Notice, parallel_map: ParallelMap
    ) -> ScanResult:
        if job.data.root == GENERATED:
            notice("The data is generated: JPEGs of coloured shapes, not photos.")
            sizes = generated_scenes.SIZES
            scenes = {s: Masked(GeneratedScenes(s), GeneratedScenes(s, masks=True), sizes[s]) for s in splits}
            return {"classes": ["background", *generated_scenes.SHAPES]}, scenes
        sources = {split: mask_folders.list_masked(Path(str(job.data.root), split), notice) for split in splits}
        classes = _classes(job, known, sources[splits[0]], notice, parallel_map)
        mask_folders.check_masks(list(sources.values()), Labelling(len(classes), job.task_options.ignore))
        return {"classes": classes}, sources

    def dataset(self, split: str, source: Any) -> Dataset:
        data, options = self._job.data, self._job.task_options
        labelling = Labelling(self.outputs, options.ignore)
        if split == "val":
            return ValidationMasks(source, labelling, data.val_resize)
        return TrainingMasks(source, labelling, options, data, self._augmentation())

    def model(self) -> nn.Module:
        return build_model(self._job.model.name, self.outputs, self._job.model.args, FAMILY)

    def pretrained_weights(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """They come with a side head, which this model may lack."""
        published, own = published_weights(self._job.model.name, {}, FAMILY), model.state_dict()
        return {name: tensor for name, tensor in published.items() if name in own}

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """Each image weighs the same, so that the way in which a batch is divided changes nothing."""
        mask, output = batch["mask"].long(), model(self._normalize(batch["image"]))
        labelled, losses = (mask != IGNORED).sum((1, 2)).clamp(min=1), []
        options: dict[str, Any] = {
            "ignore_index": IGNORED,
            "reduction": "none",
            "label_smoothing": self._job.train.label_smoothing,
        }
        for name, logits in (output if isinstance(output, dict) else {"out": output}).items():
            by_pixel = functional.cross_entropy(resized(logits.float(), mask.shape[1:]), mask, **options)
            losses.append(WEIGHTS.get(name, WEIGHTS["aux"]) * (by_pixel.sum((1, 2)) / labelled).mean())
        return torch.stack(losses).sum()

    def evaluator(self, dataset: Any, prediction_writer: PredictionWriter) -> Confusion:
        return Confusion(dataset.source, self._classes, self._job, self._normalize, prediction_writer, self._device)

    def deployed(self, model: nn.Module) -> nn.Module:
        return Logits(model)


def _classes(job: Job, known: DataFacts | None, source: Masked, notice: Notice, parallel_map: ParallelMap) -> list[str]:
    count, listed = job.task_options.num_classes, listed_classes(job.data, known)
    if listed and (job.data.classes or count in (None, len(listed[0]))):
        if count not in (None, len(listed[0])) or len(listed[0]) > mask_folders.MAX_CLASSES:
            wanted = f"segmentation.num_classes is {count}" if count else f"{mask_folders.MAX_CLASSES} is the most"
            raise RequestError(f"{listed[1]} lists {len(listed[0])} classes, but {wanted}. Make them agree.")
        return listed[0]
    if count is None:
        count = mask_folders.count_classes(source, job.task_options.ignore, parallel_map)
        notice(f"The masks have {count} classes. With segmentation.num_classes, they need not all be read first.")
    return [str(label) for label in range(count)]

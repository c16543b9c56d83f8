"""Detections, gathered over the ranks and scored by pycocotools."""

import contextlib
import io
import json
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torchvision.ops import batched_nms

from launcher.data.normalize import Normalize
from launcher.errors import RequestError
from launcher.runtime.distributed.backend import Backend, run_on_rank_zero
from launcher.runtime.learner import Batch
from launcher.spec.tasks import task_spec
from launcher.spec.tasks.detection import DetectionOptions
from launcher.tasks.detection.anchors import scores_of
from launcher.tasks.detection.coco import Annotated
from launcher.tasks.detection.dataset import letterbox
from launcher.tasks.detection.loss import YoloLoss
from launcher.tasks.prediction_writer import PredictionWriter, caption, colour_of, enlarged

try:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval
except ImportError:
    raise RequestError(task_spec("detection").missing_extra_message()) from None

CANDIDATES, KEPT = 2000, 100  # of an image, before and after NMS. COCO's scores count no more than 100
DRAWN_FROM = 0.3
STATISTICS = {"ap": 0, "ap50": 1, "ap75": 2, "ap_small": 3, "ap_medium": 4, "ap_large": 5, "ar100": 8}
Found = dict[int, NDArray[np.float64]]  # by image: rows of left, top, width, height, score and label


def suppressed(boxes: torch.Tensor, scores: torch.Tensor, options: DetectionOptions) -> torch.Tensor:
    """Of one image: rows of a box, its score and its label, the best first. A slot can be of several classes."""
    slots, labels = ((scores >= options.min_score) & boxes.isfinite().all(1, keepdim=True)).nonzero(as_tuple=True)
    best, chosen = scores[slots, labels].topk(min(CANDIDATES, len(slots)))
    boxes, labels = boxes[slots[chosen]], labels[chosen]
    return torch.column_stack([boxes, best, labels])[batched_nms(boxes, best, labels, options.nms_iou)[:KEPT]]


@dataclass
class CocoScores:
    source: Annotated
    classes: list[str]
    loss: YoloLoss
    options: DetectionOptions
    normalize: Normalize
    prediction_writer: PredictionWriter
    _found: Found = field(default_factory=dict)
    _losses: dict[int, float] = field(default_factory=dict)

    def update(self, model: nn.Module, batch: Batch) -> None:
        side, anchors, drawn = batch["image"].shape[1], self.loss.anchors, self.prediction_writer.among(batch)
        slots = anchors.slots(model(self.normalize(batch["image"])), side)
        losses, boxes = self.loss(slots, batch["boxes"], side).tolist(), anchors.decode(slots, side)
        for row, (index, readable) in enumerate(zip(batch["index"].tolist(), batch["readable"].tolist(), strict=True)):
            self._found[index] = np.zeros((0, 6))
            if readable:
                window = letterbox(self.source.sizes[index].tolist(), side)
                found = suppressed(boxes[row], scores_of(slots[row]), self.options).double().cpu().numpy()
                found[:, :4] = window.to_image(found[:, :4])
                found[:, 2:4] -= found[:, :2]
                self._found[index], self._losses[index] = found[found[:, 2:4].min(1) > 0], losses[row]
                if index in drawn:
                    self._draw(index)

    def result(self, backend: Backend) -> dict[str, float]:
        gathered = backend.gather((self._found, self._losses))
        found = {index: rows for own, _ in gathered for index, rows in own.items()}
        losses = [loss for _, own in gathered for loss in own.values()]
        scores = run_on_rank_zero(backend, lambda: coco_scores(self.source, found, len(self.classes)))
        if self.prediction_writer.whole and backend.world.is_rank_zero:
            self.prediction_writer.write("detections.json", json.dumps(_as_results(self.source, found)).encode())
        return {"loss": sum(losses) / len(losses) if losses else float("nan"), **scores, "samples": len(found)}

    def _draw(self, index: int) -> None:
        pixels, found = enlarged(self.source.pixels(index)), self._found[index]
        times = pixels.shape[1] / self.source.sizes[index][0]
        for *box, score, label in found[found[:, 4] >= DRAWN_FROM][::-1].tolist():
            left, top, width, height = (round(times * side) for side in box)
            cv2.rectangle(pixels, (left, top), (left + width, top + height), colour := colour_of(int(label)), 2)
            caption(pixels, f"{self.classes[int(label)]} {score:.2f}", left, top - 15, colour)
        self.prediction_writer.show(index, self.source.files.name(index), pixels)


def coco_scores(source: Annotated, found: Found, classes: int) -> dict[str, float]:
    """Over the images in `found`. A size of object that none of them has gets no score."""

    def as_coco(annotations: list[dict[str, Any]]) -> Any:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": index} for index in found],
            "categories": [{"id": label} for label in range(classes)],
            # From 1: pycocotools takes a match with the id 0 for none.
            "annotations": [entry | {"id": number} for number, entry in enumerate(annotations, 1)],
        }
        coco.createIndex()
        return coco

    truths = [
        {"image_id": index, "bbox": list(box), "area": area, "category_id": label, "iscrowd": int(crowd)}
        for index in sorted(found)
        for _, box, area, label, crowd in source.objects_of(index).tolist()
    ]
    guesses = [
        {"image_id": index, "bbox": box, "area": box[2] * box[3], "category_id": int(label), "score": score}
        for index in sorted(found)
        for *box, score, label in found[index].tolist()
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        judge = COCOeval(as_coco(truths), as_coco(guesses), "bbox")
        judge.evaluate()
        judge.accumulate()
        judge.summarize()
    scores = {name: 100 * float(judge.stats[at]) for name, at in STATISTICS.items() if judge.stats[at] >= 0}
    return {"ap": 0.0, "ap50": 0.0} | scores


def _as_results(source: Annotated, found: Found) -> list[dict[str, Any]]:
    """COCO's format for results, with the annotation file's own ids."""
    return [
        {"image_id": source.ids[index].item(), "category_id": source.category_ids[label], "bbox": box, "score": score}
        for index in sorted(found)
        for *box, score, label in found[index].tolist()
        if label in source.category_ids
    ]

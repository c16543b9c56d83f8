"""Scoring a detector: the detections of all ranks are gathered, and pycocotools computes their average precision."""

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

from launcher.data.normalization import Normalize
from launcher.errors import RequestError
from launcher.runtime.distributed.backend import Backend, run_on_rank_zero
from launcher.runtime.learner import Batch
from launcher.spec.tasks import task_spec
from launcher.spec.tasks.detection import DetectionOptions
from launcher.tasks.detection.anchors import class_scores
from launcher.tasks.detection.coco import CocoImages
from launcher.tasks.detection.dataset import letterbox
from launcher.tasks.detection.loss import YoloLoss
from launcher.tasks.prediction_writer import PredictionWriter, draw_caption, enlarge_for_captions, label_colour

try:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval
except ImportError:
    raise RequestError(task_spec("detection").missing_extra_message()) from None

# The limits for one image before and after non-maximum suppression. COCO's scores count at most 100 detections.
MAX_CANDIDATES, MAX_DETECTIONS = 2000, 100
MIN_DRAWN_SCORE = 0.3
# The position of each of our scores in `COCOeval.stats`.
STATS_INDEX = {"ap": 0, "ap50": 1, "ap75": 2, "ap_small": 3, "ap_medium": 4, "ap_large": 5, "ar100": 8}
# For each image's index, rows of left, top, width, height, score and label, in the original image's pixels.
Detections = dict[int, NDArray[np.float64]]


def select_detections(boxes: torch.Tensor, scores: torch.Tensor, options: DetectionOptions) -> torch.Tensor:
    """Apply the score threshold and non-maximum suppression to one image's predicted boxes and class scores.

    Return rows of left, top, right, bottom, score and label, the best first. A box can appear with several labels.
    """
    slots, labels = ((scores >= options.min_score) & boxes.isfinite().all(1, keepdim=True)).nonzero(as_tuple=True)
    scores, best = scores[slots, labels].topk(min(MAX_CANDIDATES, len(slots)))
    boxes, labels = boxes[slots[best]], labels[best]
    kept = batched_nms(boxes, scores, labels, options.nms_iou)[:MAX_DETECTIONS]
    return torch.column_stack([boxes, scores, labels])[kept]


@dataclass
class CocoEvaluator:
    """Collects the detections and the loss of each validation image, and computes COCO's scores on rank 0."""

    source: CocoImages
    classes: list[str]
    loss: YoloLoss
    options: DetectionOptions
    normalize: Normalize
    writer: PredictionWriter
    _detections: Detections = field(default_factory=dict)
    _losses: dict[int, float] = field(default_factory=dict)

    def update(self, model: nn.Module, batch: Batch) -> None:
        side, anchors, to_draw = batch["image"].shape[1], self.loss.anchors, self.writer.chosen_rows(batch)
        slots = anchors.flatten_maps(model(self.normalize(batch["image"])), side)
        losses, boxes = self.loss(slots, batch["boxes"], side).tolist(), anchors.decode(slots, side)
        for row, (index, readable) in enumerate(zip(batch["index"].tolist(), batch["readable"].tolist(), strict=True)):
            self._detections[index] = np.zeros((0, 6))
            if readable:
                window = letterbox(self.source.sizes[index].tolist(), side)
                detected = select_detections(boxes[row], class_scores(slots[row]), self.options).double().cpu().numpy()
                detected[:, :4] = window.to_image(detected[:, :4])
                detected[:, 2:4] -= detected[:, :2]  # Right and bottom become width and height.
                self._detections[index] = detected[detected[:, 2:4].min(1) > 0]
                self._losses[index] = losses[row]
                if index in to_draw:
                    self._draw_detections(index)

    def result(self, backend: Backend) -> dict[str, float]:
        by_rank = backend.gather((self._detections, self._losses))
        detections = {index: rows for rank_detections, _ in by_rank for index, rows in rank_detections.items()}
        losses = [loss for _, rank_losses in by_rank for loss in rank_losses.values()]
        scores = run_on_rank_zero(backend, lambda: coco_scores(self.source, detections, len(self.classes)))
        if self.writer.all_chosen and backend.world.is_rank_zero:
            self.writer.write_file("detections.json", json.dumps(_as_coco_results(self.source, detections)).encode())
        return {"loss": sum(losses) / len(losses) if losses else float("nan"), **scores, "samples": len(detections)}

    def _draw_detections(self, index: int) -> None:
        """Save the image `index` with its confident detections drawn on it, the best on top."""
        pixels, detected = enlarge_for_captions(self.source.read_pixels(index)), self._detections[index]
        scale = pixels.shape[1] / self.source.sizes[index][0]
        for *box, score, label in detected[detected[:, 4] >= MIN_DRAWN_SCORE][::-1].tolist():
            left, top, width, height = (round(scale * value) for value in box)
            cv2.rectangle(pixels, (left, top), (left + width, top + height), colour := label_colour(int(label)), 2)
            draw_caption(pixels, f"{self.classes[int(label)]} {score:.2f}", left, top - 15, colour)
        self.writer.write_picture(index, self.source.files.name(index), pixels)


def coco_scores(source: CocoImages, detections: Detections, num_classes: int) -> dict[str, float]:
    """Return COCO's average precisions and recall in percent, over the images that are keys of `detections`.

    The score for a size of object (small, medium or large) is left out if those images have no object of that size.
    """

    def as_coco(annotations: list[dict[str, Any]]) -> Any:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": index} for index in detections],
            "categories": [{"id": label} for label in range(num_classes)],
            # The ids start at 1, because pycocotools takes a match with the id 0 for no match.
            "annotations": [entry | {"id": number} for number, entry in enumerate(annotations, 1)],
        }
        coco.createIndex()
        return coco

    truths = [
        {"image_id": index, "bbox": list(box), "area": area, "category_id": label, "iscrowd": int(crowd)}
        for index in sorted(detections)
        for _, box, area, label, crowd in source.image_objects(index).tolist()
    ]
    predictions = [
        {"image_id": index, "bbox": box, "area": box[2] * box[3], "category_id": int(label), "score": score}
        for index in sorted(detections)
        for *box, score, label in detections[index].tolist()
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(as_coco(truths), as_coco(predictions), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    scores = {name: 100 * float(evaluation.stats[i]) for name, i in STATS_INDEX.items() if evaluation.stats[i] >= 0}
    return {"ap": 0.0, "ap50": 0.0} | scores


def _as_coco_results(source: CocoImages, detections: Detections) -> list[dict[str, Any]]:
    """Return `detections` in COCO's format for results, with the annotation file's own image and category ids."""
    return [
        {"image_id": source.ids[index].item(), "category_id": source.category_ids[label], "bbox": box, "score": score}
        for index in sorted(detections)
        for *box, score, label in detections[index].tolist()
        if label in source.category_ids
    ]

"""YOLO's loss, for all of a batch's boxes at once."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from launcher.tasks.detection.anchors import Anchors
from launcher.tasks.detection.dataset import PADDING, UNSURE

WITHIN_CROWD = 0.5  # of a prediction's area
TINY = 1e-9
entropy = partial(functional.binary_cross_entropy_with_logits, reduction="none")


def _area(boxes: torch.Tensor) -> torch.Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _shared(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    width, height = (
        (torch.minimum(one[..., axis + 2], other[..., axis + 2]) - torch.maximum(one[..., axis], other[..., axis]))
        for axis in (0, 1)
    )
    return width.clamp(min=0) * height.clamp(min=0)


def generalised_iou(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    shared = _shared(one, other)
    union = _area(one) + _area(other) - shared
    hull = (torch.maximum(one[..., 2:4], other[..., 2:4]) - torch.minimum(one[..., :2], other[..., :2])).prod(-1)
    return shared / union - (hull - union) / hull


@dataclass(frozen=True)
class YoloLoss:
    anchors: Anchors
    giou: bool
    ignore_iou: float
    smoothing: float = 0

    def __call__(self, slots: torch.Tensor, boxes: torch.Tensor, side: int) -> torch.Tensor:
        """For each image, summed over its boxes and slots."""
        targets, predicted = self.anchors.encode(boxes, side), self.anchors.decode(slots, side)
        rows, taught = torch.arange(len(slots), device=slots.device)[:, None], targets.taught.float()
        own = slots[rows, targets.slot]
        if self.giou:
            misplaced = 1 - generalised_iou(predicted[rows, targets.slot], boxes)
        else:
            misplaced = (entropy(own[..., :2], targets.centre) + (own[..., 2:4] - targets.size) ** 2 / 2).sum(-1)
        classes = torch.arange(slots.shape[-1] - 5, device=slots.device)
        labels = (boxes[..., 4:] == classes) * (1 - self.smoothing) + self.smoothing / len(classes)
        of_boxes = (2 - _area(boxes) / side**2) * misplaced + entropy(own[..., 5:], labels).sum(-1)

        present = torch.zeros_like(slots[..., 4]).scatter_add_(1, targets.slot, taught)
        counts = (present > 0) | ~self._excused(predicted.detach(), boxes)
        return (of_boxes * taught).sum(1) + (entropy(slots[..., 4], present) * counts).sum(1)

    def _excused(self, predicted: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """The slots that are not background: those that fit a true box well, or lie in a crowd."""
        one, other, label = predicted[:, None], boxes[:, :, None], boxes[:, :, None, 4]
        shared, area = _shared(one, other), _area(one)
        needed = torch.where(label == UNSURE, WITHIN_CROWD * area, self.ignore_iou * (area + _area(other) - shared))
        return ((shared >= needed + TINY) & (label != PADDING)).any(1)

"""Between boxes in pixels and a YOLO's maps. Each anchor in each cell is a slot, and predicts one box."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from launcher.errors import RequestError
from launcher.spec.tasks.detection import DetectionOptions
from launcher.tasks.detection.yolo import ANCHORS_PER_CELL, STRIDES

PUBLISHED = {
    "yolov3": [[10, 13], [16, 30], [33, 23], [30, 61], [62, 45], [59, 119], [116, 90], [156, 198], [373, 326]],
    "yolov4": [[12, 16], [19, 36], [40, 28], [36, 75], [76, 55], [72, 146], [142, 110], [192, 243], [459, 401]],
}
# YOLOv4 stretches the sigmoid, so that a centre can reach the edge of its cell.
REACH = {"yolov3": (1.0, 1.0, 1.0), "yolov4": (1.2, 1.1, 1.05)}
CHOICES = 3  # of anchors, for a box whose best slot another box has taken
MAX_LOG_SIZE = 8


@dataclass(frozen=True)
class Targets:
    """Each is (batch, boxes, ...)."""

    slot: torch.Tensor
    taught: torch.Tensor  # false for padding, for crowds, and for a box that found no free slot
    centre: torch.Tensor  # what the sigmoid should give
    size: torch.Tensor  # the logit


class Anchors(nn.Module):
    sizes: torch.Tensor
    strides: torch.Tensor
    reach: torch.Tensor

    def __init__(self, model: str, options: DetectionOptions) -> None:
        super().__init__()
        kind = model.lower() if model.lower() in PUBLISHED else "yolov3"
        self.register_buffer("sizes", torch.tensor(options.anchors or PUBLISHED[kind], dtype=torch.float32))
        for name, by_level in (("strides", STRIDES), ("reach", REACH[kind])):
            self.register_buffer(name, torch.tensor(by_level, dtype=torch.float32).repeat_interleave(ANCHORS_PER_CELL))

    def slots(self, maps: Sequence[torch.Tensor], side: int) -> torch.Tensor:
        """(batch, slots, logits): by stride, then row, column and anchor."""
        if [tuple(level.shape[2:]) for level in maps] != [(side // stride,) * 2 for stride in STRIDES]:
            raise RequestError("model.name: a detector must return three maps, at strides 8, 16 and 32 in that order.")
        cells = [level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps]
        return torch.cat(cells, 1).unflatten(2, (ANCHORS_PER_CELL, -1)).flatten(1, 2).float()

    def decode(self, slots: torch.Tensor, side: int) -> torch.Tensor:
        """Left, top, right and bottom."""
        places = []
        for level, stride in enumerate(STRIDES):
            numbers = torch.arange((across := side // stride) ** 2 * ANCHORS_PER_CELL, device=slots.device)
            cell, anchor = numbers // ANCHORS_PER_CELL, numbers % ANCHORS_PER_CELL + level * ANCHORS_PER_CELL
            places.append(torch.stack([cell % across, cell // across, anchor], 1))
        place = torch.cat(places)
        reach, stride_of = self.reach[place[:, 2], None], self.strides[place[:, 2], None]
        centre = (place[:, :2] + 0.5 + (slots[..., :2].sigmoid() - 0.5) * reach) * stride_of
        half = self.sizes[place[:, 2]] * slots[..., 2:4].clamp(max=MAX_LOG_SIZE).exp() / 2
        return torch.cat([centre - half, centre + half], -1)

    def encode(self, boxes: torch.Tensor, side: int) -> Targets:
        """Each box goes to the anchor that is most like it, in the cell of its centre. Nothing waits for the device."""
        centre, size = (boxes[..., :2] + boxes[..., 2:4]) / 2, boxes[..., 2:4] - boxes[..., :2]
        shared = torch.minimum(size[..., None, :], self.sizes).prod(-1)
        ranked = (shared / (size.prod(-1, keepdim=True) + self.sizes.prod(-1) - shared)).topk(CHOICES).indices
        across = (side / self.strides).long()
        before = ((across**2).cumsum(0) - across**2)[::ANCHORS_PER_CELL].repeat_interleave(ANCHORS_PER_CELL)

        def cell_of(anchor: torch.Tensor) -> torch.Tensor:
            return torch.minimum((centre / self.strides[anchor, None]).long(), across[anchor, None] - 1)

        waiting = boxes[..., 4] >= 0
        chosen, slot = ranked[..., 0], torch.full_like(ranked[..., 0], -1)
        for anchor in ranked.unbind(-1):
            column, row = cell_of(anchor).unbind(-1)
            wanted = before[anchor] + (row * across[anchor] + column) * ANCHORS_PER_CELL + anchor % ANCHORS_PER_CELL
            earlier = ((wanted[:, :, None] == wanted[:, None]) & waiting[:, None]).tril(-1).any(-1)
            wins = waiting & ~earlier & (wanted[:, :, None] != slot[:, None]).all(-1)
            chosen, slot, waiting = anchor.where(wins, chosen), wanted.where(wins, slot), waiting & ~wins
        within = centre / self.strides[chosen, None] - cell_of(chosen)
        offsets = 0.5 + (within - 0.5) / self.reach[chosen, None], (size / self.sizes[chosen]).log()
        return Targets(slot.clamp(min=0), slot >= 0, *offsets)


class Detector(nn.Module):
    """Returns each slot's box in the input's pixels, and its score for each class."""

    def __init__(self, model: nn.Module, anchors: Anchors, side: int) -> None:
        super().__init__()
        self.model, self.anchors, self._side = model, anchors, side

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        slots = self.anchors.slots(self.model(images), self._side)
        return self.anchors.decode(slots, self._side), scores_of(slots)


def scores_of(slots: torch.Tensor) -> torch.Tensor:
    return slots[..., 4:5].sigmoid() * slots[..., 5:].sigmoid()

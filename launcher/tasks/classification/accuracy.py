"""Top-1 and top-5."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional

from launcher.data.normalize import Normalize
from launcher.runtime.distributed.backend import Backend
from launcher.runtime.learner import Batch
from launcher.tasks.classification.dataset import NO_LABEL
from launcher.tasks.prediction_writer import PredictionWriter, caption, enlarged

RIGHT, WRONG = (34, 136, 51), (204, 51, 17)
STILLS = 4  # of a clip that is drawn


@dataclass
class Accuracy:
    """A sample with several views is judged by the mean of their probabilities."""

    normalize: Normalize
    device: torch.device
    classes: list[str]
    name: Callable[[int], str]
    prediction_writer: PredictionWriter
    views: int = 1
    mirrored: bool = False  # each view also counts in its mirror image
    view_name: str | None = None  # the views are then scored one by one too, under this name
    _sums: torch.Tensor = field(init=False)

    def __post_init__(self) -> None:
        self._sums = torch.zeros(2, 5, dtype=torch.float64, device=self.device)

    def update(self, model: nn.Module, batch: Batch) -> None:
        labels, logits = batch["label"], model(self.normalize(batch["image"])).float()
        if self.view_name:
            self._sums[1] += _counts(logits, labels)
        if self.views > 1:
            sides = [logits, model(self.normalize(batch["image"].flip(2))).float()] if self.mirrored else [logits]
            views = torch.cat([side.log_softmax(1).unflatten(0, (-1, self.views)) for side in sides], 1)
            labels, logits = labels[:: self.views], views.logsumexp(1)
        self._sums[0] += _counts(logits, labels)
        for index, row in self.prediction_writer.among(batch).items():
            self._draw(index, batch["image"][row], logits[row // self.views], int(labels[row // self.views]))

    def result(self, backend: Backend) -> dict[str, float]:
        (samples, readable, loss, top1, top5), (views, _, _, view_top1, view_top5) = backend.sum(self._sums).tolist()
        scores = {"loss": loss / readable if readable else float("nan")}
        scores |= {"top1": 100 * top1 / samples, "top5": 100 * top5 / samples}
        if name := self.view_name:
            scores |= {f"{name}_top1": 100 * view_top1 / views, f"{name}_top5": 100 * view_top5 / views}
        return scores | {"samples": round(samples)}

    def _draw(self, index: int, image: torch.Tensor, logits: torch.Tensor, label: int) -> None:
        if label == NO_LABEL:
            return
        stills = image[:: -(-len(image) // STILLS)] if image.dim() == 4 else image[None]
        pixels, (chance, guess) = enlarged(torch.cat(list(stills), 1).cpu().numpy()), logits.softmax(0).max(0)
        caption(pixels, f"{self.classes[guess]} {chance:.0%}", 0, 0, RIGHT if guess == label else WRONG)
        if guess != label:
            caption(pixels, self.classes[label], 0, 16, RIGHT)
        self.prediction_writer.show(index, self.name(index), pixels)


def _counts(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    hits &= logits.isfinite().all(1, keepdim=True)  # NaNs have an order too, but it is no prediction
    losses = functional.cross_entropy(logits, labels, reduction="none")
    rows = (torch.ones_like(losses), labels != NO_LABEL, losses, hits[:, 0], hits.any(1))
    return torch.stack([row.double() for row in rows]).sum(1)

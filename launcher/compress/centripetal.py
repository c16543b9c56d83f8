"""Centripetal SGD (Ding et al. 2019): the filters of a cluster are trained into one."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from launcher.compress.clustering import clustered, responses
from launcher.compress.pruner import Pruner, PruningContext
from launcher.compress.trim import row_targets
from launcher.errors import RequestError
from launcher.runtime.distributed.backend import run_on_rank_zero
from launcher.runtime.hooks.schedules import rate_factor

OF_VECTORS = 0.1  # of the strength, for batch norms and biases
MERGED = 1e-6  # of the distance at the start
STRENGTHS = np.geomspace(1e-3, 1e3, 61)
STRENGTH = "/strength"


def distance_left(setting: PruningContext, strengths: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each strength, as a fraction, at the end. A cluster shares its gradient, so the data plays no part."""
    job, momentum = setting.job, setting.job.optimizer.momentum
    pull = np.outer([1, OF_VECTORS], strengths)
    distance, speed, recent = np.ones_like(pull), np.zeros_like(pull), np.zeros_like(pull)
    with np.errstate(all="ignore"):
        for step in range(setting.last_step):
            speed = momentum * speed + pull * distance
            push = pull * distance + momentum * speed if job.optimizer.name == "nesterov" else speed
            distance -= (
                setting.peak_rate * rate_factor(job.schedule, step, setting.steps_per_epoch, job.train.epochs) * push
            )
            recent = np.maximum(abs(distance), 0.8 * recent)  # it swings, and so passes through zero
    return np.nan_to_num(recent.max(0), nan=np.inf)


class Centripetal(Pruner):
    """The weight decay is left to the optimizer, which adds to the gradient just what the method would."""

    def start(self) -> str | None:
        setting, given = self._setting, self._options.strength
        left = distance_left(setting, STRENGTHS)
        enough = float(STRENGTHS[np.argmax(left <= max(MERGED, left.min()))])
        remedy = f"Use compress.strength={enough:.2g}."
        if left.min() > MERGED:
            remedy = "Raise compress.epochs and train.epochs, or lower optimizer.momentum."
            if given is None and not self._options.force:
                raise RequestError(f"compress: no strength merges clusters in {setting.last_step} steps. {remedy}")
        merge_targets = run_on_rank_zero(setting.backend, self._clusters)
        self.load_state_dict(
            {STRENGTH: enough} | {g.layers[0]: own for g, own in zip(self._groups, merge_targets, strict=True)}
        )
        notice = f"The clusters are pulled together for {setting.last_step} steps, with strength {self._strength:.2g}."
        too_weak = given and distance_left(setting, np.array([given]))[0] > 10 * MERGED and not self._options.force
        return f"{notice} That is unlikely to merge them. {remedy}" if too_weak else notice

    def _clusters(self) -> list[torch.Tensor]:
        setting, merge_targets = self._setting, []
        described = responses(setting.model, self._groups, setting.exercise)
        for group, rows, count in zip(
            self._groups, described, setting.channels.evenly_narrowed(self._options), strict=True
        ):
            blocks = enumerate(rows.chunk(group.blocks))
            merge_targets.append(
                torch.cat([clustered(own, count // group.blocks) + at * len(own) for at, own in blocks])
            )
        return merge_targets

    def state_dict(self) -> dict[str, Any]:
        return {g.layers[0]: own for g, own in zip(self._groups, self._homes, strict=True)} | {STRENGTH: self._strength}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._homes = [state[group.layers[0]] for group in self._groups]
        self._strength: float = self._options.strength or state[STRENGTH]
        self._pulled: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor, float]] = []
        for name, merge_targets in row_targets(self._setting.model.state_dict(), self._groups, self._homes).items():
            rows = (merge_targets.bincount()[merge_targets] > 1).nonzero()[:, 0]
            if (weight := self._setting.parameters.get(name)) is not None and len(rows):
                # As a matrix, because a GPU's scattered sums differ from run to run.
                together = (merge_targets[rows, None] == merge_targets[rows]).float()
                mean = (together / together.sum(1)).to(weight.device)
                # A tensor with a lower rate is pulled harder, so that all merge together.
                factor = (1 if weight.dim() > 1 else OF_VECTORS) / (self._setting.multipliers.get(name) or 1)
                self._pulled.append((weight, rows.to(weight.device), mean, factor * self._strength))

    @torch.no_grad()
    def before_update(self, step: int) -> None:
        for weight, rows, mean, strength in self._pulled:
            if weight.grad is not None:
                own = weight[rows]
                shared = mean @ weight.grad[rows].sub_(own, alpha=strength).reshape(len(rows), -1)
                weight.grad[rows] = shared.view(own.shape).add_(own, alpha=strength)

    @torch.no_grad()
    def figures(self) -> dict[str, float]:
        """Of the tensor that is furthest from merged, relative to its size."""
        distances = []
        for weight, rows, mean, _ in self._pulled:
            own = weight[rows].reshape(len(rows), -1)
            distances.append((own - mean @ own).norm() / weight.norm().clamp(min=1e-12))
        return {"cluster_distance": torch.stack(distances).max().item() if distances else 0.0}

    def is_over(self, steps_done: int) -> bool:
        return steps_done >= self._setting.last_step

    def merge_targets(self) -> list[torch.Tensor]:
        return self._homes

    def objection(self, change: float) -> str | None:
        distance, tolerance = self.figures()["cluster_distance"], self._options.tolerance
        if distance <= tolerance and change <= tolerance:
            return None
        swings = distance_left(self._setting, np.array([self._strength]))[0] > 1
        return (
            f"The clusters have not merged: they are {distance:.2g} apart, and a trim would change an output by "
            f"{change:.2g}, where {tolerance:.2g} is allowed. Resume with more compress.epochs and train.epochs, and "
            f"a compress.strength {'below' if swings else 'above'} {self._strength:.2g}."
        )

"""Centripetal SGD (Ding et al. 2019): train the filters of each cluster to become equal, so that one can be kept."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from launcher.compress.clustering import channel_responses, cluster_filters
from launcher.compress.pruner import Pruner, PruningContext
from launcher.compress.trim import row_targets
from launcher.errors import RequestError
from launcher.runtime.distributed.backend import run_on_rank_zero
from launcher.runtime.hooks.schedules import rate_factor

BIAS_STRENGTH_FACTOR = 0.1  # Batch norms and biases get this fraction of the centripetal strength.
MERGED_DISTANCE = 1e-6  # A cluster counts as merged at this fraction of its starting distance.
CANDIDATE_STRENGTHS = np.geomspace(1e-3, 1e3, 61)
STRENGTH_KEY = "/strength"  # In the state dict, whose other keys are layer names.


def predict_distances(context: PruningContext, strengths: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return, for each strength, the fraction of a filter's distance from its cluster's mean that pruning will leave.

    This simulates SGD with momentum under the job's schedule. The filters of a cluster share one gradient, so the data
    plays no part.
    """
    job, momentum = context.job, context.job.optimizer.momentum
    pull = np.outer([1, BIAS_STRENGTH_FACTOR], strengths)
    distance, velocity, envelope = np.ones_like(pull), np.zeros_like(pull), np.zeros_like(pull)
    with np.errstate(all="ignore"):
        for step in range(context.last_step):
            velocity = momentum * velocity + pull * distance
            update = pull * distance + momentum * velocity if job.optimizer.name == "nesterov" else velocity
            rate = context.peak_rate * rate_factor(job.schedule, step, context.steps_per_epoch, job.train.epochs)
            distance -= rate * update
            # The distance oscillates through zero, so a single small value does not mean that it has settled.
            envelope = np.maximum(abs(distance), 0.8 * envelope)
    return np.nan_to_num(envelope.max(0), nan=np.inf)


class CentripetalPruner(Pruner):
    """Clusters the filters once, and then changes their gradients so that those of a cluster converge.

    Weight decay is left to the optimizer, which adds the same term to the gradient as the paper does.
    """

    def start(self) -> str | None:
        """Cluster the filters, and choose the weakest strength that merges them in time, unless the job gives one."""
        context, given = self._context, self._options.strength
        distances = predict_distances(context, CANDIDATE_STRENGTHS)
        sufficient = float(CANDIDATE_STRENGTHS[np.argmax(distances <= max(MERGED_DISTANCE, distances.min()))])
        remedy = f"Use compress.strength={sufficient:.2g}."
        if distances.min() > MERGED_DISTANCE:
            remedy = "Raise compress.epochs and train.epochs, or lower optimizer.momentum."
            if given is None and not self._options.force:
                raise RequestError(f"compress: no strength merges clusters in {context.last_step} steps. {remedy}")
        self.load_state_dict(run_on_rank_zero(context.backend, self._find_clusters) | {STRENGTH_KEY: sufficient})
        notice = f"The clusters are pulled together for {context.last_step} steps, with strength {self._strength:.2g}."
        too_weak = given and predict_distances(context, np.array([given]))[0] > 10 * MERGED_DISTANCE
        warning = f" That strength is unlikely to merge them. {remedy}" if too_weak and not self._options.force else ""
        return notice + warning

    def _find_clusters(self) -> dict[str, Any]:
        """Return each group's merge targets, by its first layer. No cluster spans a grouped convolution's blocks."""
        context, clusters = self._context, {}
        responses = channel_responses(context.model, self._groups, context.run_on_samples)
        kept_counts = context.channels.uniform_kept_counts(self._options)
        for group, rows, count in zip(self._groups, responses, kept_counts, strict=True):
            blocks = enumerate(rows.chunk(group.blocks))
            targets = [cluster_filters(block, count // group.blocks) + index * len(block) for index, block in blocks]
            clusters[group.layers[0]] = torch.cat(targets)
        return clusters

    def state_dict(self) -> dict[str, Any]:
        return self._clusters | {STRENGTH_KEY: self._strength}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._clusters = {group.layers[0]: state[group.layers[0]] for group in self._groups}
        self._strength: float = self._options.strength or state[STRENGTH_KEY]
        # Each entry has a parameter, its rows that share a cluster, the matrix that averages them, and its strength.
        self._clustered_weights: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor, float]] = []
        for name, targets in row_targets(self._context.model.state_dict(), self._groups, self.merge_targets()).items():
            rows = (targets.bincount()[targets] > 1).nonzero()[:, 0]
            if (weight := self._context.parameters.get(name)) is not None and len(rows):
                # The means are a matrix product, because a GPU's scatter-add differs from run to run.
                same_cluster = (targets[rows, None] == targets[rows]).float()
                averaging = (same_cluster / same_cluster.sum(1)).to(weight.device)
                # A tensor with a lower learning rate is pulled harder, so that all tensors merge at the same time.
                factor = (1 if weight.dim() > 1 else BIAS_STRENGTH_FACTOR) / (self._context.multipliers.get(name) or 1)
                self._clustered_weights.append((weight, rows.to(weight.device), averaging, factor * self._strength))

    @torch.no_grad()
    def before_update(self, step: int) -> None:
        """Set each filter's gradient to its cluster's mean gradient + strength * (filter - its cluster's mean)."""
        for weight, rows, averaging, strength in self._clustered_weights:
            if weight.grad is not None:
                filters = weight[rows]
                shared = averaging @ weight.grad[rows].sub_(filters, alpha=strength).reshape(len(rows), -1)
                weight.grad[rows] = shared.view(filters.shape).add_(filters, alpha=strength)

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        """Return the largest distance of any tensor's rows from their cluster means, relative to the tensor's norm."""
        distances = []
        for weight, rows, averaging, _ in self._clustered_weights:
            filters = weight[rows].reshape(len(rows), -1)
            distances.append((filters - averaging @ filters).norm() / weight.norm().clamp(min=1e-12))
        return {"cluster_distance": torch.stack(distances).max().item() if distances else 0.0}

    def is_over(self, steps_done: int) -> bool:
        return steps_done >= self._context.last_step

    def merge_targets(self) -> list[torch.Tensor]:
        return list(self._clusters.values())

    def reason_not_to_trim(self, output_change: float) -> str | None:
        """Return why not to trim, if the clusters' distance or `output_change` exceeds `compress.tolerance`."""
        distance, tolerance = self.metrics()["cluster_distance"], self._options.tolerance
        if distance <= tolerance and output_change <= tolerance:
            return None
        diverges = predict_distances(self._context, np.array([self._strength]))[0] > 1
        return (
            f"The clusters have not merged: they are {distance:.2g} apart, and a trim would change an output by "
            f"{output_change:.2g}, where {tolerance:.2g} is allowed. Resume with more compress.epochs and "
            f"train.epochs, and a compress.strength {'below' if diverges else 'above'} {self._strength:.2g}."
        )

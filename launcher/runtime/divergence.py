"""Noticing that training has diverged, so that it neither burns GPU-hours nor replaces good checkpoints."""

import math
from collections.abc import Iterable

import torch

from launcher.errors import UnrecoverableError
from launcher.runtime.checkpoint.format import State

PATIENCE = 20  # steps: under a loss scale, a few that overflow are skipped and do no harm
ADVICE = "Resume with a lower optimizer.lr, a longer warm-up, or another train.precision."


class Divergence:
    def __init__(self) -> None:
        self._in_a_row = 0

    def note(self, losses: Iterable[float]) -> None:
        for loss in losses:
            self._in_a_row = 0 if math.isfinite(loss) else self._in_a_row + 1
        if self._in_a_row >= PATIENCE:
            raise UnrecoverableError(
                f"The loss is not finite, and has not been for {self._in_a_row} steps. {ADVICE}",
                cause="non_finite_loss",
            )


def check_weights(weights: State, step: int) -> None:
    # Only NaN: a mask or a running minimum may well be infinite.
    if name := next((name for name, value in weights.items() if torch.is_tensor(value) and value.isnan().any()), None):
        raise UnrecoverableError(
            f"{name} is not finite at step {step}, so that step is not saved. {ADVICE}", cause="non_finite_loss"
        )

"""Detecting that training has diverged, so that the run neither wastes GPU-hours nor replaces good checkpoints."""

import math
from collections.abc import Iterable

import torch

from launcher.errors import UnrecoverableError
from launcher.runtime.checkpoint.format import State

# This many bad steps in a row end the run. With loss scaling, a few steps that overflow are skipped and do no harm.
MAX_BAD_STEPS = 20
ADVICE = "Resume with a lower optimizer.lr, a longer warm-up, or another train.precision."


class DivergenceDetector:
    """Ends the run once the loss has been NaN or infinite for too many steps in a row."""

    def __init__(self) -> None:
        self._bad_steps = 0

    def record(self, losses: Iterable[float]) -> None:
        """Record the losses of the latest steps, oldest first, and raise an error if training has diverged."""
        for loss in losses:
            self._bad_steps = 0 if math.isfinite(loss) else self._bad_steps + 1
        if self._bad_steps >= MAX_BAD_STEPS:
            raise UnrecoverableError(
                f"The loss is not finite, and has not been for {self._bad_steps} steps. {ADVICE}",
                cause="non_finite_loss",
            )


def check_weights(weights: State, step: int) -> None:
    """Raise an error if a weight is NaN. Infinity is allowed, because a mask or a running minimum may be infinite."""
    if name := next((name for name, value in weights.items() if torch.is_tensor(value) and value.isnan().any()), None):
        raise UnrecoverableError(
            f"{name} is not finite at step {step}, so that step is not saved. {ADVICE}", cause="non_finite_loss"
        )

"""Deciding when to write a checkpoint, which one is the best, and which one a run continues from."""

import math
import time
from collections.abc import Mapping
from typing import Any

from launcher.errors import RequestError
from launcher.runs import checkpoints
from launcher.runs.directory import Attempt
from launcher.runtime.checkpoint.background_writer import BackgroundWriter, Parts
from launcher.runtime.checkpoint.encryption import Cipher
from launcher.runtime.checkpoint.format import (
    Checkpoint,
    DamagedCheckpoint,
    Stateful,
    read_checkpoint,
    write_checkpoint,
)
from launcher.runtime.divergence import check_weights
from launcher.runtime.reporter import Reporter
from launcher.spec.options import training
from launcher.spec.options.training import read_secret

TRAINING, PRUNING = "train", "prune"  # The names of phases, as checkpoints store them.


class Saver:
    """Writes the checkpoints of one phase in the background, and keeps track of the best validation score.

    Every rank has a saver, but only rank 0 is given the `attempt`, and only rank 0 writes. `parts` holds the objects
    whose state is saved, by name. `phase` and `architecture` are stored as they are. `score` names the metric that
    picks the best checkpoint, for which higher is better.
    """

    def __init__(
        self,
        parts: Mapping[str, Stateful],
        phase: str,
        architecture: dict[str, Any],
        score: str,
        steps_per_epoch: int,
        options: training.Checkpoint,
        attempt: Attempt | None,
        reporter: Reporter,
    ) -> None:
        self._parts, self._phase, self._architecture, self._score = parts, phase, architecture, score
        self._steps_per_epoch, self._options = steps_per_epoch, options
        self._attempt, self._reporter = attempt, reporter
        self._best: float | None = None
        self._saved_at = time.monotonic()
        self._writer = BackgroundWriter()
        secret = read_secret(options) if attempt else None
        self._cipher = Cipher.derive(secret) if secret else None
        if self._cipher:
            self._cipher.encrypt(b"", "")  # This finds a missing library now, and not at the first save.

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load the best score and each part's state from `checkpoint`. A part that it lacks keeps its initial state."""
        self._set_best(checkpoint.parts["best"]["score"])
        for name, part in self._parts.items():
            if name in checkpoint.parts:
                part.load_state_dict(checkpoint.parts[name])

    def is_due(self, step: int) -> bool:
        """Return whether a periodic checkpoint is due after `step`. Raise the error of a background write, if any."""
        self._writer.check()
        every, every_steps = self._options.every, self._options.every_steps
        overdue = self._attempt is not None and every is not None and time.monotonic() - self._saved_at >= every
        return overdue or (every_steps is not None and step % every_steps == 0)

    def note_scores(self, scores: Mapping[str, float]) -> bool:
        """Record a validation's scores, and return whether the `best` link should move to this step.

        NaN never counts as the best score. Until a score is a number, the link follows the newest validation, so that
        `eval` and `export` always have a checkpoint to read.
        """
        if improved := self._best is None or scores[self._score] > self._best:
            self._set_best(scores[self._score])
        return improved

    def _set_best(self, score: float | None) -> None:
        # No later score would compare as higher than NaN.
        self._best = None if score is None or math.isnan(score) else score
        self._reporter.report(score=self._score, best_score=self._best)

    def save(self, step: int, best: bool = False, validation_pending: bool = False) -> None:
        """Copy the parts' state, and start writing it in the background. The checkpoint is on disk after `finish`.

        `best` moves the `best` link to this checkpoint. `validation_pending` makes a resumed run validate first.
        """
        if (attempt := self._attempt) is None:
            return
        position = {"step": step, "epoch": step / self._steps_per_epoch, "steps_per_epoch": self._steps_per_epoch}
        position["owes_validation"] = validation_pending

        def write(parts: Parts) -> None:
            check_weights(parts["model"], step)
            with checkpoints.new_checkpoint(attempt, step, best, self._options) as folder:
                write_checkpoint(Checkpoint(self._phase, position, self._architecture, parts), folder, self._cipher)
            self._reporter.event("checkpoint", step=step, best=best)

        self.finish()
        states = {name: part.state_dict() for name, part in self._parts.items()}
        self._writer.write(states | {"best": {"score": self._best}}, write)
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        """Wait until the checkpoint that is being written, if any, is on disk."""
        with self._reporter.busy():
            self._writer.wait()


def latest_valid_checkpoint(attempt: Attempt, options: training.Checkpoint, reporter: Reporter) -> Checkpoint | None:
    """Return the checkpoint to continue from: `latest`, or if that is damaged, the newest undamaged one before it.

    Return None if the run has no checkpoint. Checkpoints that an earlier attempt left half-written are removed.
    """
    run = attempt.run
    checkpoints.remove_partial(attempt)
    latest, folders = (run.checkpoints / "latest").resolve().name, checkpoints.list_oldest_first(run)
    if latest in (names := [folder.name for folder in folders]):
        del folders[names.index(latest) + 1 :]
    for folder in reversed(folders):
        try:
            with reporter.busy():
                return read_checkpoint(folder, read_secret(options))
        except DamagedCheckpoint as error:
            reporter.notice(f"{error} Trying the previous checkpoint.")
    if folders:
        raise RequestError(f"Every checkpoint in {run.checkpoints} is damaged. To start over, move them away.")
    return None

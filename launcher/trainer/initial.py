"""The weights that `model.weights` names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.models.narrowing import Widths
from launcher.models.weight_files import read_tensors, read_widths
from launcher.runs.checkpoints import locate_weights
from launcher.runtime import averaging
from launcher.runtime.backend import Backend, from_first
from launcher.runtime.checkpoint import read_checkpoint
from launcher.runtime.saver import PRUNING
from launcher.spec.job import Job
from launcher.spec.secret import read_secret
from launcher.spec.training import PRETRAINED, Model
from launcher.tasks.task import Facts


@dataclass(frozen=True)
class StoredWeights:
    tensors: dict[str, Any]
    facts: Facts | None = None
    position: dict[str, Any] = field(default_factory=dict)
    inplace_abn: bool | None = None  # a file does not say
    widths: Widths = field(default_factory=dict)


def initial_weights(job: Job, backend: Backend, notice: Callable[[str], None]) -> StoredWeights | None:
    """On rank 0, the weights that are in a file or a run. The others get them when the model is broadcast."""
    found: list[StoredWeights] = []
    if job.model.weights not in (None, PRETRAINED):
        from_first(backend, lambda: found.append(_read(job.model, read_secret(job.checkpoint), notice)))
    return found[0] if found else None


def _read(options: Model, secret: bytes | None, notice: Callable[[str], None]) -> StoredWeights:
    path = locate_weights(Path(str(options.weights)))
    if not path.is_dir():
        return StoredWeights(read_tensors(path, options.strip_prefix), widths=read_widths(path))
    checkpoint = read_checkpoint(path, secret, only=["model", averaging.PART])
    if checkpoint.phase == PRUNING:
        notice(f"{path} is from before its run's trim, so the model is no smaller yet.")
    built, tensors = checkpoint.architecture, averaging.scored_weights(checkpoint.parts)
    return StoredWeights(
        tensors, built["facts"], checkpoint.position, built.get("inplace_abn", False), built.get("widths", {})
    )

"""Changing a job: the one way to do it, and which changes a run that has already started can take."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from launcher.errors import RequestError
from launcher.spec.conflicts import conflicts
from launcher.spec.job import Job
from launcher.spec.parse.keys import SECTIONS
from launcher.spec.parse.load import sentence

# With another value for one of these, the checkpoint and the position in it would mean something else.
FIXED = (
    "task",
    "task_args",
    "detection.anchors",
    "model.name",
    "model.args",
    "model.inplace_abn",
    "optimizer.name",
    "optimizer.masks",
    "train.batch_size",
    "train.seed",
    "compress.method",
    "compress.keep_flops",
    "compress.keep_width",
    "compress.residuals",
)
# These say where and for how long a job runs, not which job it is.
INCIDENTAL = {
    *("name", "resources", "slurm", "launch", "container", "env", "setup", "runs_dir", "workdir", "checkpoint"),
    *("backend", "data.workers", "data.max_unreadable", "data.node_local", "train.epochs", "train.max_steps"),
    *("train.micro_batch_size", "train.log_every", "train.compile", "train.gradient_compression"),
    *("copy_to", "modules", "pass_env", "data.stage", "data.decode", "video.index_dir"),
    *("train.profile", "train.validate_every", "train.histograms", "train.draw"),
}


def resolve(job: Job, changes: Mapping[str, Any]) -> Job:
    """Apply `changes` to a copy of `job`, then check types and conflicts as for a job file. Raises RequestError.

    A dict changes some options of a section, and None clears an option or a section. An option that was never given
    stays so, because a run's snapshot may be of an older release, which refuses keys that it does not know.
    """
    given = job.model_dump(exclude_unset=True)
    for key, value in changes.items():
        given[key] = given.get(key, {}) | value if key in SECTIONS and isinstance(value, dict) else value
    try:
        resolved = Job.model_validate(given)
        problems = list(conflicts(resolved))
    except ValidationError as invalid:
        problems = [(".".join(map(str, error["loc"])), sentence(error)) for error in invalid.errors()]
    if problems:
        raise RequestError("\n".join(f"{key} {message}" for key, message in problems))
    return resolved


def differences(stored: Job, given: Job) -> dict[str, str]:
    before, after = stored.flat(), given.flat()
    return {key: f"{key} from {before[key]} to {after[key]}" for key in before if before[key] != after[key]}


def check_resumable(stored: Job, given: Job, has_checkpoint: bool) -> None:
    """Refuse the overrides of a `resume` that could not do what they say."""
    changed = differences(stored, given)
    if "params" in changed:
        raise RequestError("params were written into the job when it was submitted. Override the key that uses them.")
    if (stored.command is None) != (given.command is None):
        raise RequestError("A run cannot change between a command and the built-in trainer. Submit a new one.")
    if has_checkpoint and (refused := [changed[key] for key in (*FIXED, "model.weights") if key in changed]):
        raise RequestError(
            f"The checkpoint cannot continue after changing {'; '.join(refused)}. "
            "To start a new run from its weights, submit with model.weights=RUN."
        )


def check_same(stored: Job, given: Job, where: object) -> None:
    """Refuse a different job aimed at an existing run directory."""
    changed = differences(stored, given)
    if refused := [text for key, text in changed.items() if not {key, key.partition(".")[0]}.intersection(INCIDENTAL)]:
        raise RequestError(
            f"{where} holds a different job: this one changes {'; '.join(refused)}. "
            "Choose another --run-dir, or change that run with `launcher resume RUN KEY=VALUE`."
        )

"""The `checkpoints/` folder: names, links and how many are kept. What is inside one is `runtime.checkpoint`'s."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.errors import RequestError
from launcher.runs import files
from launcher.runs.directory import Attempt, RunDirectory

MANIFEST = "manifest.json"
NAME = re.compile(r"step-(\d+)\.attempt-(\d+)")


def oldest_first(run: RunDirectory) -> list[Path]:
    found = [(match, path) for path in run.checkpoints.glob("*") if (match := NAME.fullmatch(path.name))]
    return [path for _, path in sorted(found, key=lambda pair: (int(pair[0][2]), int(pair[0][1])))]


@contextmanager
def new_checkpoint(attempt: Attempt, step: int, best: bool, keep: int) -> Iterator[Path]:
    """A folder to fill. It gets its name and links when it is whole, and only then are older ones removed."""
    folder = attempt.run.checkpoints
    final = folder / f"step-{step:09}.attempt-{attempt.number}"
    scratch = files.scratch_beside(final)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        scratch.rename(final)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    # `best` first: a crash between the two then repeats the validation that chose it.
    for link in ("best", "latest") if best else ("latest",):
        files.replace_link(folder / link, final.name)
    kept = (folder / "best").resolve().name
    every = oldest_first(attempt.run)
    for old in every[: every.index(final) + 1][:-keep]:
        if old.name != kept:
            shutil.rmtree(old.rename(files.scratch_beside(old)))


def remove_partial(run: RunDirectory) -> None:
    """What an attempt that was killed while saving left behind."""
    for scratch in run.checkpoints.glob(".step-*.partial"):
        shutil.rmtree(scratch, ignore_errors=True)


def choose(run: RunDirectory, which: str) -> Path:
    """The checkpoint that `best`, `latest`, a checkpoint's name or a path stands for."""
    path = run.checkpoints / which if which in ("best", "latest") or NAME.fullmatch(which) else Path(which).absolute()
    if path.exists():
        return path
    if not (run.checkpoints / "latest").exists():
        raise RequestError(f"{run.path} has no checkpoint yet. `launcher status` shows how far it is.")
    names = ", ".join(entry.name for entry in sorted(run.checkpoints.glob("[!.]*")))
    raise RequestError(f"{run.path} has no checkpoint {which}. Give --checkpoint one of: {names}.")


def locate_weights(path: Path) -> Path:
    """The checkpoint folder or the file that `model.weights` stands for."""
    if RunDirectory(path).exists():
        return choose(RunDirectory.open(path), "best")
    if (path / MANIFEST).is_file() or (path.is_file() and path.suffix.lower() == ".safetensors"):
        return path
    found = "is not" if path.exists() else "does not exist. It must be"
    raise RequestError(f"model.weights: {path} {found} `pretrained`, a run, a checkpoint or a .safetensors file.")

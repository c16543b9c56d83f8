"""The `checkpoints/` folder: names, links and how many are kept. What is inside one is `runtime.checkpoint`'s."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.errors import RequestError
from launcher.runs import files
from launcher.runs.directory import Attempt, RunDirectory
from launcher.spec.options.training import Checkpoint

MANIFEST = "manifest.json"
TORCH, HDF5 = (".pt", ".pth", ".bin", ".ckpt", ".tar"), (".h5", ".hdf5")
WEIGHT_FILES = (".safetensors", *TORCH, *HDF5)
NAME = re.compile(r"step-(\d+)\.attempt-(\d+)")


def oldest_first(run: RunDirectory) -> list[Path]:
    found = [(match, path) for path in run.checkpoints.glob("*") if (match := NAME.fullmatch(path.name))]
    return [path for _, path in sorted(found, key=lambda pair: (int(pair[0][2]), int(pair[0][1])))]


def last_change(run: RunDirectory) -> int:
    """When a checkpoint last appeared: the trainer's, or whatever a command keeps in the folder."""
    times = [0]
    for top in run.checkpoints.glob("[!.]*"):
        with suppress(OSError):
            times += [entry.lstat().st_mtime_ns for entry in (top, *top.rglob("*"))]
    return max(times)


@contextmanager
def new_checkpoint(attempt: Attempt, step: int, best: bool, options: Checkpoint) -> Iterator[Path]:
    """A folder to fill. It gets its name and links when it is whole, and only then are older ones removed."""
    run = attempt.fenced_run
    final = run.checkpoints / f"step-{step:09}.attempt-{attempt.number}"
    scratch = files.scratch_beside(final)
    scratch.mkdir()
    try:
        yield scratch
        files.sync_folder(scratch)
        scratch.rename(final)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    # `best` first: a crash between the two then repeats the validation that chose it.
    for link in ("best", "latest") if best else ("latest",):
        files.replace_link(run.checkpoints / link, final.name)
    files.sync_folder(run.checkpoints)
    every = oldest_first(run)
    every = every[: every.index(final) + 1]
    kept = {(run.checkpoints / "best").resolve().name, *_first_of_each_period(every, options.keep_every)}
    for old in every[: -options.keep]:
        if old.name not in kept:
            shutil.rmtree(old.rename(files.scratch_beside(old)))


def _first_of_each_period(folders: list[Path], seconds: float | None) -> list[str]:
    firsts: dict[float, str] = {}
    for folder in folders if seconds else ():
        with suppress(OSError, ValueError, KeyError):  # a damaged one is not worth keeping
            firsts.setdefault(json.loads((folder / MANIFEST).read_bytes())["time"] // seconds, folder.name)
    return list(firsts.values())


def remove_partial(attempt: Attempt) -> None:
    """What an earlier attempt left behind while saving."""
    for scratch in attempt.fenced_run.checkpoints.glob(".step-*.partial"):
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
    if (path / MANIFEST).is_file() or (path.is_file() and path.suffix.lower() in WEIGHT_FILES):
        return path
    found = "is not" if path.exists() else "does not exist. It must be"
    raise RequestError(
        f"model.weights: {path} {found} `pretrained`, a run, a checkpoint or a file that ends in "
        + ", ".join(WEIGHT_FILES)
    )

"""Checking that `outputs` which are added to a stopped run do not hide the files that it has already written."""

import shlex
from pathlib import Path

from launcher.errors import RequestError
from launcher.runs.directory import RunDirectory
from launcher.runs.snapshot.locations import Snapshot


def check_added_outputs(run: RunDirectory, added: set[str], update_code: bool) -> None:
    """Raise RequestError if one of the `added` outputs would replace a folder with files outside the run's snapshot."""
    if not added or not run.last_attempt().number:
        return
    try:
        snapshot = Snapshot.from_run(run)
    except RequestError:  # A damaged snapshot does not say where the run has worked.
        return
    for name in sorted(added):
        output = snapshot.start / name
        if not output.is_dir() or not any(output.iterdir()):
            continue
        if snapshot.checkout and (link := _path_to_replace(snapshot, name, update_code)):
            path, copy = shlex.quote(str(link)), shlex.quote(f"{link}.copy")
            command = f"cp -RLp {path} {copy} && rm -r {path} && mv {copy} {path}"
            original = snapshot.checkout / output.relative_to(snapshot.root)
        elif not snapshot.checkout and update_code:  # The run has worked in place until now.
            path = shlex.quote(str(run.code / name))
            command, original = f"mkdir -p {path} && cp -RLp {shlex.quote(str(output))}/. {path}", output
            if (run.code / name).is_dir():
                continue
        else:
            continue
        raise RequestError(
            f"{run.path} has been using {original}, which may hold its checkpoints. With `outputs: [{name}]`, it would "
            "no longer see those files. Resume without changing `outputs`, or submit a new run, or first give this "
            f"run a copy of the files: {command}"
        )


def _path_to_replace(snapshot: Snapshot, name: str, update_code: bool) -> Path | None:
    """Return the path in the snapshot that must become a real copy for the output `name` to keep its files, if any."""
    root, output = snapshot.root.resolve(), snapshot.start / name
    for step in (*reversed(Path(name).parents[:-1]), Path(name)):
        if not (snapshot.start / step).resolve().is_relative_to(root):
            return snapshot.start / step
    # A folder with tracked files is real, and has links to its other entries. A new snapshot leaves those links out.
    has_links = update_code and any(not path.resolve().is_relative_to(root) for path in output.rglob("*"))
    return output if has_links else None

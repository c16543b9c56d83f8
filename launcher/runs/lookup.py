"""Finding a run or a sweep by its path, its name or its scheduler's job id."""

import contextlib
from pathlib import Path

from launcher.errors import RequestError, suggest
from launcher.runs.directory import RunDirectory
from launcher.runs.sweep import SWEEP_FILE, Sweep
from launcher.spec.parse.load import runs_dir_of_site
from launcher.spec.sites import site_files_in_use


def runs_folders() -> list[Path]:
    """Return the folders in which runs are looked up by name: ./runs, and the `runs_dir` of each site file."""
    folders = [Path("runs")]
    for file in site_files_in_use():
        with contextlib.suppress(RequestError):  # A site file's mistakes are reported when a job uses that file.
            folders += filter(None, [runs_dir_of_site(file)])
    return list({folder.resolve(): folder for folder in folders}.values())


def sweeps_in(*folders: Path) -> list[Sweep]:
    return [Sweep(file.parent) for folder in folders for file in folder.resolve().glob(f"*/{SWEEP_FILE}")]


def runs_in(*folders: Path) -> list[RunDirectory]:
    """Return the runs in `folders`, including the runs of sweeps, newest first."""
    runs = [RunDirectory(file.parent) for folder in folders for file in folder.resolve().glob("*/run.json")]
    runs += [run for sweep in sweeps_in(*folders) for run in sweep.runs()]
    return sorted(runs, key=_creation_time, reverse=True)


def _creation_time(run_or_sweep: RunDirectory | Sweep) -> float:
    return run_or_sweep.metadata().get("created", 0)


def find_run_or_sweep(reference: str) -> RunDirectory | Sweep:
    """Return the run or sweep that a path, a folder's name, a job id or a job's name refers to.

    If several runs or sweeps have that job name, return the newest.
    """
    if run_or_sweep := _open_if_present(Path(reference)):
        return run_or_sweep
    folders = runs_folders()
    for folder in folders:
        if run_or_sweep := _open_if_present(folder / reference):
            return run_or_sweep
    candidates: list[RunDirectory | Sweep] = [*runs_in(*folders), *sweeps_in(*folders)]
    for entry in sorted(candidates, key=_creation_time, reverse=True):
        if entry.metadata().get("name") == reference or (reference[:1].isdecimal() and reference in entry.job_ids()):
            return entry.open(entry.path)
    hint = suggest(reference, sorted({str(entry.metadata().get("name")) for entry in candidates}))
    raise RequestError(
        f"{reference} is not a run directory, nor the name or job id of a run in {' or '.join(map(str, folders))}. "
        + (hint or "Give the path that submit printed.")
    )


def _open_if_present(path: Path) -> RunDirectory | Sweep | None:
    if RunDirectory(path).exists():
        return RunDirectory.open(path)
    return Sweep.open(path) if Sweep(path).exists() else None


def find_run(reference: str) -> RunDirectory:
    """Return the run that a path, a name or a job id refers to. A sweep is an error."""
    if isinstance(run_or_sweep := find_run_or_sweep(reference), Sweep):
        raise RequestError(f"{reference} is a sweep. Give one of its runs, such as {run_or_sweep.path / '0'}.")
    return run_or_sweep


def find_runs(reference: str) -> list[RunDirectory]:
    """Return the one run that a path, a name or a job id refers to, or all the runs if it refers to a sweep."""
    runs = run_or_sweep.runs() if isinstance(run_or_sweep := find_run_or_sweep(reference), Sweep) else [run_or_sweep]
    if not runs:
        raise RequestError(f"{reference} is a sweep whose runs have all been removed. Submit it again.")
    return runs

"""Finding a run or a sweep by its path, its name or its Slurm job id."""

import contextlib
from pathlib import Path

from launcher.errors import RequestError, suggest
from launcher.runs.directory import RunDirectory
from launcher.runs.sweep import ABOUT, Sweep
from launcher.spec.parse.load import runs_dir_of_site
from launcher.spec.sites import site_files_in_use


def runs_folders() -> list[Path]:
    """Where a name is looked for: ./runs, and where the sites put theirs."""
    folders = [Path("runs")]
    for file in site_files_in_use():
        with contextlib.suppress(RequestError):  # its mistakes are reported when a job uses it
            folders += filter(None, [runs_dir_of_site(file)])
    return list({folder.resolve(): folder for folder in folders}.values())


def sweeps_in(*folders: Path) -> list[Sweep]:
    return [Sweep(file.parent) for folder in folders for file in folder.resolve().glob(f"*/{ABOUT}")]


def runs_in(*folders: Path) -> list[RunDirectory]:
    """With those of sweeps, newest first."""
    runs = [RunDirectory(file.parent) for folder in folders for file in folder.resolve().glob("*/run.json")]
    runs += [run for sweep in sweeps_in(*folders) for run in sweep.runs()]
    return sorted(runs, key=_created, reverse=True)


def _created(found: RunDirectory | Sweep) -> float:
    return found.about().get("created", 0)


def find(reference: str) -> RunDirectory | Sweep:
    """A job's name stands for its newest run or sweep."""
    if found := _at(Path(reference)):
        return found
    folders = runs_folders()
    for folder in folders:
        if found := _at(folder / reference):
            return found
    every: list[RunDirectory | Sweep] = [*runs_in(*folders), *sweeps_in(*folders)]
    for one in sorted(every, key=_created, reverse=True):
        if one.about().get("name") == reference or (reference[:1].isdecimal() and reference in one.job_ids()):
            return one.open(one.path)
    hint = suggest(reference, sorted({str(one.about().get("name")) for one in every}))
    raise RequestError(
        f"{reference} is not a run directory, nor the name or job id of a run in {' or '.join(map(str, folders))}. "
        + (hint or "Give the path that submit printed.")
    )


def _at(path: Path) -> RunDirectory | Sweep | None:
    if RunDirectory(path).exists():
        return RunDirectory.open(path)
    return Sweep.open(path) if Sweep(path).exists() else None


def find_run(reference: str) -> RunDirectory:
    if isinstance(found := find(reference), Sweep):
        raise RequestError(f"{reference} is a sweep. Give one of its runs, such as {found.path / '0'}.")
    return found


def find_runs(reference: str) -> list[RunDirectory]:
    """One, or all of a sweep's."""
    runs = found.runs() if isinstance(found := find(reference), Sweep) else [found]
    if not runs:
        raise RequestError(f"{reference} is a sweep whose runs have all been removed. Submit it again.")
    return runs

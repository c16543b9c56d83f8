"""Finding a run by its path, its name or its Slurm job id."""

from pathlib import Path

from launcher.errors import RequestError, suggest
from launcher.runs.directory import RunDirectory


def runs_in(runs_dir: Path) -> list[RunDirectory]:
    """Newest first."""
    runs = [RunDirectory(file.parent.resolve()) for file in runs_dir.glob("*/run.json")]
    return sorted(runs, key=lambda run: run.about().get("created", 0), reverse=True)


def find_run(reference: str, runs_dir: Path = Path("runs")) -> RunDirectory:
    """A job's name stands for its newest run."""
    for path in (Path(reference), runs_dir / reference):
        if RunDirectory(path).exists():
            return RunDirectory.open(path)
    runs = runs_in(runs_dir)
    for run in runs:
        if run.about().get("name") == reference or (reference[:1].isdecimal() and reference in run.job_ids()):
            return RunDirectory.open(run.path)
    hint = suggest(reference, sorted({str(run.about().get("name")) for run in runs}))
    raise RequestError(
        f"{reference} is not a run directory, nor the name or job id of a run in ./{runs_dir}. "
        + (hint or "Give the path that submit printed.")
    )

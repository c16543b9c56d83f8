"""Arguments that several commands take."""

import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer

from launcher.errors import RequestError
from launcher.runs.lookup import runs_folders, runs_in
from launcher.spec.job import Job
from launcher.spec.parse.keys import DOTTED, SECTIONS
from launcher.spec.sites import site_files


def _run_names(incomplete: str) -> list[str]:
    folders = runs_folders()
    names = [one.about().get("name", "") for one in runs_in(*folders)]
    names += [entry.name for folder in folders for entry in folder.glob("[!.]*")]
    return [name for name in dict.fromkeys(names) if name.startswith(incomplete)]


def _keys(incomplete: str) -> list[str]:
    keys = [*(key for key in Job.model_fields if key not in SECTIONS), *DOTTED]
    return [f"{key}=" for key in keys if key.startswith(incomplete)]


def _sites(incomplete: str) -> list[str]:
    return [name for name in site_files() if name.startswith(incomplete)]


JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.", show_default=False)]
RunName = Annotated[
    str,
    typer.Argument(metavar="RUN", help="A run's path, name or job id.", show_default=False, autocompletion=_run_names),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=10.", show_default=False, autocompletion=_keys),
]
RunDir = Annotated[Path | None, typer.Option(metavar="DIR", help="The run directory. Default: a new one in runs_dir.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow the run, and exit 1 unless it completes.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Which = Annotated[str | None, typer.Option(metavar="best|latest|PATH", help="The checkpoint. Default: best.")]
Site = Annotated[
    str | None, typer.Option(metavar="NAME", help="A site profile. Default: $LAUNCHER_SITE.", autocompletion=_sites)
]
Local = Annotated[bool, typer.Option("--local", help="Fit the job to this machine, and skip its setup.")]
AfterRuns = Annotated[
    list[str] | None,
    typer.Option(
        "--after", metavar="RUN", help="Start when that run or sweep has completed.", autocompletion=_run_names
    ),
]
AtOnce = Annotated[int | None, typer.Option(min=1, metavar="N", help="How many of a sweep's runs Slurm runs at once.")]
AttemptNumber = Annotated[int | None, typer.Option("--attempt", min=1, metavar="N", help="Default: the latest.")]


def require_torch(command: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise RequestError(f"`launcher {command}` needs torch, which {sys.executable} lacks. Use the full install.")

"""The arguments and options that several commands take, with their help and their shell completion."""

import importlib.util
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from launcher.errors import RequestError
from launcher.runs.lookup import entries_in, runs_folders
from launcher.spec.job import Job
from launcher.spec.parse.keys import DOTTED_KEYS, SECTIONS
from launcher.spec.sites import site_files


def _run_names(incomplete: str) -> list[str]:
    """Return the job names and folder names of runs that start with `incomplete`, for shell completion."""
    folders = runs_folders()
    names = [about["name"] for about in entries_in(folders, left_out=[]).values()]
    names += [entry.name for folder in folders for entry in folder.glob("[!.]*")]
    return [name for name in dict.fromkeys(names) if name.startswith(incomplete)]


def _job_keys(incomplete: str) -> list[str]:
    """Return `KEY=` for each key of a job file that starts with `incomplete`, for shell completion."""
    keys = [*(key for key in Job.model_fields if key not in SECTIONS), *DOTTED_KEYS]
    return [f"{key}=" for key in keys if key.startswith(incomplete)]


def _site_names(incomplete: str) -> list[str]:
    """Return the names of the site profiles that start with `incomplete`, for shell completion."""
    return [name for name in site_files() if name.startswith(incomplete)]


JobFile = Annotated[Path, Argument(metavar="JOB", help="The YAML file that describes the job.")]
RunName = Annotated[str, Argument(metavar="RUN", help="A run's path, name or job id.", autocompletion=_run_names)]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Changes to the job, such as train.epochs=10.", autocompletion=_job_keys),
]
RunDir = Annotated[Path | None, Option(metavar="DIR", help="The run directory. Default: a new folder in runs_dir.")]
Wait = Annotated[bool, Option("--wait", help="Show the run's progress until it ends. Exit with 1 unless it completes.")]
Json = Annotated[bool, Option("--json", help="Print the answer as one JSON object.")]
CheckpointName = Annotated[str | None, Option(metavar="best|latest|PATH", help="The checkpoint to use. Default: best.")]
Site = Annotated[
    str | None,
    Option(metavar="NAME", help="The cluster's site profile. Default: $LAUNCHER_SITE.", autocompletion=_site_names),
]
Local = Annotated[bool, Option("--local", help="Use this machine: fit the job to its devices, and skip `setup`.")]
AfterRuns = Annotated[
    list[str] | None,
    Option(metavar="RUN", help="Start only when the run or sweep RUN has completed.", autocompletion=_run_names),
]
AtOnce = Annotated[int | None, Option(min=1, metavar="N", help="Let at most N of a sweep's runs run at the same time.")]
AttemptNumber = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Show attempt N, the Nth start of the run's ranks. Default: the latest."),
]


def require_torch(command: str) -> None:
    """Raise RequestError, naming `command`, if this Python has no torch. torch is not imported."""
    if importlib.util.find_spec("torch") is None:
        raise RequestError(f"`launcher {command}` needs torch, which {sys.executable} lacks. Use the full install.")

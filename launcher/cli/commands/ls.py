"""`launcher ls`."""

import json as encoding
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.arguments import Json
from launcher.cli.output.printing import figures, say, short, table
from launcher.errors import RequestError
from launcher.launch import control
from launcher.runs.directory import FORMAT
from launcher.runs.lookup import runs_folders, runs_in
from launcher.runs.state import ACTIVE, scheduler_state_of
from launcher.spec.parse.units import format_roughly


def ls(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Default: ./runs, and the sites' runs_dir.")
    ] = None,
    active: Annotated[bool, typer.Option("--active", help="Only those that are pending or running.")] = False,
    json: Json = False,
) -> None:
    """List runs, newest last, with their progress, speed, time left and best score."""
    if folder and not folder.is_dir():
        raise RequestError(f"{folder} is not a folder. Give the one that holds the runs.")
    folders = [folder] if folder else runs_folders()
    created = {}
    for run in reversed(runs_in(*folders)):
        if (about := run.about()).get("format") == FORMAT:
            created[run] = about["created"]
        else:
            say(f"{short(run.path)} is left out: its run.json is damaged, or from a later release.")
    found = zip(control.statuses(list(created)), created.values(), strict=True)
    shown = [(status, then) for status, then in found if status.state in ACTIVE or not active]
    for trouble in {
        status.reason for status, _ in shown if scheduler_state_of(status).scheduler_is_down and status.state in ACTIVE
    }:
        say(f"{trouble}. Runs that were active are shown as they last were.")
    if json:
        print(encoding.dumps({"runs": [asdict(status) for status, _ in shown]}))
    elif shown:
        rows = [
            {"run": short(status.path), "state": status.state, **figures(status)}
            | {"job": status.job_id or "", "age": format_roughly(time.time() - then)}
            for status, then in shown
        ]
        print(table(rows))
    else:
        say(f"There are no {'active ' * active}runs in {' or '.join(map(str, folders))}.")

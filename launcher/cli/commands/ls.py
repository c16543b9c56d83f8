"""`launcher ls`."""

import time
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from launcher.cli.arguments import Json
from launcher.cli.output.printing import format_table, progress_cells, say, short_path
from launcher.errors import RequestError
from launcher.launch import control
from launcher.runs.directory import FORMAT
from launcher.runs.lookup import runs_folders, runs_in
from launcher.runs.state import ACTIVE_STATES, scheduler_state_of
from launcher.spec.parse.units import format_roughly


def ls(
    folder: Annotated[
        Path | None, Argument(metavar="[DIR]", help="The folder of runs. Default: ./runs, and every site's runs_dir.")
    ] = None,
    active: Annotated[bool, Option("--active", help="List only the runs that are pending or running.")] = False,
    json: Json = False,
) -> None:
    """List runs, newest last, with their progress, speed, time left and best score."""
    if folder and not folder.is_dir():
        raise RequestError(f"{folder} is not a folder. Give the one that holds the runs.")
    folders = [folder] if folder else runs_folders()
    creation_times = {}
    for run in reversed(runs_in(*folders)):
        if (about := run.metadata()).get("format") == FORMAT:
            creation_times[run] = about["created"]
        else:
            say(f"{short_path(run.path)} is left out: its run.json is damaged, or from a later release.")
    listed = zip(control.statuses(list(creation_times)), creation_times.values(), strict=True)
    shown = [(status, created) for status, created in listed if status.state in ACTIVE_STATES or not active]
    unfinished = [status for status, _ in shown if status.state in ACTIVE_STATES]
    for reason in {status.reason for status in unfinished if scheduler_state_of(status).scheduler_is_down}:
        say(f"{reason}. Runs that were active are shown as they last were.")
    if json:
        print(dumps({"runs": [asdict(status) for status, _ in shown]}))
    elif shown:
        rows = [
            {"run": short_path(status.path), "state": status.state, **progress_cells(status)}
            | {"job": status.job_id or "", "age": format_roughly(time.time() - created)}
            for status, created in shown
        ]
        print(format_table(rows))
    else:
        say(f"There are no {'active ' if active else ''}runs in {' or '.join(map(str, folders))}.")

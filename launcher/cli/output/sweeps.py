"""How a sweep is shown and followed."""

import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import typer

from launcher.cli.output.printing import command_for, figures, print_notices, say, table
from launcher.launch import control
from launcher.launch.schedulers import scheduler_named
from launcher.launch.sweeps import cancel_sweep
from launcher.runs import metrics
from launcher.runs.directory import RunDirectory
from launcher.runs.failures.explanation import explain
from launcher.runs.files import Record
from launcher.runs.state import ACTIVE
from launcher.runs.sweep import Sweep, state_of


def as_record(sweep: Sweep) -> Record:
    about, statuses = sweep.about(), control.statuses(sweep.runs())
    runs = [asdict(status) | {"settings": about["settings"][int(Path(status.path).name)]} for status in statuses]
    return {"state": state_of(statuses), "name": about["name"], "path": str(sweep.path), "runs": runs}


def results(sweep: Sweep) -> str:
    about, statuses, rows = sweep.about(), control.statuses(sweep.runs()), []
    for status in statuses:
        run = RunDirectory(Path(status.path))
        latest = metrics.latest(run) if status.best_score is None else {}
        scores = metrics.values_of(latest.get("val") or next(reversed(latest.values()), {}))
        cause = {"cause": explain(run, status).cause if status.state == "failed" else ""}
        own = {"run": run.path.name, **about["settings"][int(run.path.name)], "state": status.state, **figures(status)}
        rows.append(own | {name: value for name, value in scores.items() if name not in own} | cause)
    counts = ", ".join(f"{count} {state}" for state, count in Counter(status.state for status in statuses).items())
    return f"{about['name']}: {counts}\n{table(rows)}"


def announce(sweep: Sweep, wait: bool) -> None:
    print(sweep.path, flush=True)
    runs = sweep.runs()
    print_notices(runs[0].last_submission())
    job_ids = dict.fromkeys(filter(None, (run.last_submission().owner().job_id for run in runs)))
    arrays = ", ".join(dict.fromkeys(job_id.partition("_")[0] for job_id in job_ids))
    title = scheduler_named(runs[0].last_submission().owner().scheduler_name).title
    say(f"{len(runs)} runs, " + (f"as {title} array {arrays}." if arrays else "one after another."))
    if not wait:
        return say(f"See how they are doing with: {command_for('status', sweep)}")
    try:
        completed = _follow(sweep, on_slurm=bool(arrays))
    except KeyboardInterrupt:
        if arrays:
            say(f"The sweep goes on. To end it: {command_for('cancel', sweep)}")
            raise
        say("Stopping cleanly.")
        cancel_sweep(sweep)
        completed = False
    say(results(sweep))
    if not completed:
        say(f"Retry those that did not complete with: {command_for('resume', sweep)}")
        raise typer.Exit(1)


def _follow(sweep: Sweep, on_slurm: bool) -> bool:
    began, said = time.monotonic(), dict[str, str]()
    while True:
        statuses = control.statuses(sweep.runs())
        for status in statuses:
            if said.get(status.path, "pending") != status.state:
                say(f"{status.name}: {status.state}")
            said[status.path] = status.state
        if (state := state_of(statuses)) not in ACTIVE:
            return state == "completed"
        time.sleep(control.query_interval(time.monotonic() - began) if on_slurm else 0.3)

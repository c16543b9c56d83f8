"""`launcher status`."""

from dataclasses import asdict

from launcher.cli.arguments import Json, RunName
from launcher.cli.printing import failure_log, headline
from launcher.launch import control
from launcher.runs import files
from launcher.runs.lookup import find_run
from launcher.runs.metrics import summary
from launcher.runs.time_use import seconds_of, shares


def status(run: RunName, json: Json = False) -> None:
    """Show a run's state and its latest scores."""
    directory = find_run(run)
    current = control.status(directory)
    if json:
        print(files.as_json(asdict(current)))
        return
    print(headline(current))
    print(f"{current.path}, attempt {current.attempts}" + (f", Slurm job {current.job_id}" if current.job_id else ""))
    latest = {record["split"]: record for record in files.read_records(directory.metrics) if "split" in record}
    times = [shares(seconds)] if (seconds := seconds_of(directory)) else []
    for line in [
        *map(summary, latest.values()),
        *times,
        *(failure_log(directory) if current.state == "failed" else ()),
    ]:
        print(line)

"""`launcher status`."""

from dataclasses import asdict, replace

from launcher.cli.arguments import Json, RunName
from launcher.cli.output import sweeps
from launcher.cli.output.printing import explanation_lines, figures, headline, job_label, short
from launcher.launch import control
from launcher.runs import files, metrics
from launcher.runs.failures.explanation import explain
from launcher.runs.lookup import find
from launcher.runs.report.time_use import seconds_of, shares
from launcher.runs.sweep import Sweep


def status(run: RunName, json: Json = False) -> None:
    """Show a run's state, progress and scores, or a sweep's table of results."""
    directory = find(run)
    if isinstance(directory, Sweep):
        print(files.as_json(sweeps.as_record(directory)) if json else sweeps.results(directory))
        return
    current = control.status(directory)
    if json:
        print(files.as_json(asdict(current)))
        return
    failed, known = current.state == "failed", figures(current)
    facts = [short(current.path), f"attempt {current.attempts}", job_label(directory.last_submission())]
    facts += [known["left"] and f"{known['left']} left", known["best"] and f"best {known['best']}"]
    print(
        headline(replace(current, reason=None) if failed else current),
        ", ".join(filter(None, facts)),
        *map(metrics.summary, metrics.latest(directory).values()),
        *([shares(seconds)] if (seconds := seconds_of(directory)) else []),
        *(explanation_lines(explain(directory, current)) if failed else ()),
        sep="\n",
    )

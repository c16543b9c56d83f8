"""`launcher why`."""

from dataclasses import asdict, replace
from pathlib import Path

from launcher.cli.arguments import AttemptNumber, Json, RunName
from launcher.cli.output.printing import explanation_lines, print_left_out, status_line
from launcher.errors import DamagedError
from launcher.launch import control
from launcher.launch.schedulers import scheduler_named
from launcher.runs import files
from launcher.runs.directory import RunDirectory
from launcher.runs.failures.explanation import explain, explain_attempt
from launcher.runs.lookup import find_runs


def why(run: RunName, attempt: AttemptNumber = None, json: Json = False) -> None:
    """Explain why a run failed or is waiting: the rank that failed first, the cause, and what to change."""
    left_out: list[DamagedError] = []
    statuses = control.statuses(find_runs(run), left_out)
    if left_out and all(status.state == "completed" for status in statuses):
        raise left_out[0]
    print_left_out(left_out)
    # For a sweep, explain the first run whose state comes earliest in this order.
    order = ("failed", "pending", "running", "cancelled", "completed")
    status = min(statuses, key=lambda status: order.index(status.state))
    directory = RunDirectory(Path(status.path))
    explanation = explain_attempt(directory, attempt) if attempt else explain(directory, status)
    if explanation.cause == "pending":
        submission = directory.last_submission()
        summary, advice = scheduler_named(submission.owner().scheduler_name).explain_wait(submission, status.reason)
        explanation = replace(explanation, summary=summary, advice=advice)
    if json:
        evidence = "\n".join([explanation.summary, *explanation.lines])
        print(files.as_json({"state": status.state, "path": status.path, "evidence": evidence} | asdict(explanation)))
    else:
        print(status_line(replace(status, reason=None)), *explanation_lines(explanation), sep="\n")

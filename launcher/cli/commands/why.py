"""`launcher why`."""

from dataclasses import asdict, replace

from launcher.cli.arguments import AttemptNumber, Json, RunName
from launcher.cli.output.printing import explanation_lines, status_line
from launcher.launch import control
from launcher.launch.schedulers import scheduler_named
from launcher.runs import files
from launcher.runs.failures.explanation import explain, explain_attempt
from launcher.runs.lookup import find_runs


def why(run: RunName, attempt: AttemptNumber = None, json: Json = False) -> None:
    """Explain why a run failed or is waiting: the rank that failed first, the cause, and what to change."""
    runs = find_runs(run)
    # For a sweep, explain the first run whose state comes earliest in this order.
    order = ("failed", "pending", "running", "cancelled", "completed")
    directory, status = min(zip(runs, control.statuses(runs), strict=True), key=lambda pair: order.index(pair[1].state))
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

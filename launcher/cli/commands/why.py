"""`launcher why`."""

from dataclasses import asdict, replace

from launcher.cli.arguments import AttemptNumber, Json, RunName
from launcher.cli.output.printing import explanation_lines, headline
from launcher.launch import control
from launcher.launch.schedulers import scheduler_named
from launcher.runs import files
from launcher.runs.failures.explanation import explain, explain_attempt
from launcher.runs.lookup import find_runs


def why(run: RunName, attempt: AttemptNumber = None, json: Json = False) -> None:
    """Explain why a run failed or is waiting: the rank that failed first, the cause, and what to change."""
    runs = find_runs(run)
    # Of a sweep's runs, the first that needs explaining.
    order = ("failed", "pending", "running", "cancelled", "completed")
    directory, status = min(zip(runs, control.statuses(runs), strict=True), key=lambda pair: order.index(pair[1].state))
    found = explain_attempt(directory, attempt) if attempt else explain(directory, status)
    if found.cause == "pending":
        submission = directory.last_submission()
        summary, advice = scheduler_named(submission.owner().scheduler_name).explain_wait(submission, status.reason)
        found = replace(found, summary=summary, advice=advice)
    if json:
        evidence = "\n".join([found.summary, *found.lines])
        print(files.as_json({"state": status.state, "path": status.path, "evidence": evidence} | asdict(found)))
    else:
        print(headline(replace(status, reason=None)), *explanation_lines(found), sep="\n")

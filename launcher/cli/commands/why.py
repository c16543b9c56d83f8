"""`launcher why`."""

from dataclasses import asdict, replace

from launcher.cli.arguments import AttemptNumber, Json, RunName
from launcher.cli.output.printing import explanation_lines, headline
from launcher.launch import control
from launcher.launch.schedulers.slurm import commands as scheduler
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
    if found.cause == "pending" and status.job_id and (start := scheduler.expected_start(status.job_id)):
        found = replace(found, summary=f"{found.summary}. Slurm expects it to start at {start}")
    if json:
        evidence = "\n".join([found.summary, *found.lines])
        print(files.as_json({"state": status.state, "path": status.path, "evidence": evidence} | asdict(found)))
    else:
        print(headline(replace(status, reason=None)), *explanation_lines(found), sep="\n")

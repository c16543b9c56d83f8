"""`launcher check`."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from launcher.cli.arguments import JobFile, Json, Local, Overrides, RunDir, Site
from launcher.cli.output.follow import follow
from launcher.cli.output.printing import say, short
from launcher.launch.allocation import Machine
from launcher.launch.checks.finding import Finding
from launcher.launch.checks.node_probe import command_python_file, findings_from_answers, probe_job, read_answers
from launcher.launch.checks.preflight import run_all_checks
from launcher.launch.placement import place
from launcher.launch.submit import submit_new
from launcher.runs import files
from launcher.runs.failures.explanation import explain
from launcher.runs.state import last_state_event
from launcher.spec.job import Job
from launcher.spec.parse.load import load_job


def check(
    job_file: JobFile,
    overrides: Overrides = None,
    on_cluster: Annotated[
        bool, typer.Option("--on-cluster", help="Also test every node, in a short allocation and the real image.")
    ] = False,
    site: Site = None,
    run_dir: RunDir = None,
    local: Local = False,
    json: Json = False,
) -> None:
    """Find a job's mistakes before the queue: resources, data, image, mounts and disk space."""
    given = load_job(job_file, overrides or [], site=site)
    job, notices = place(given, Machine.here(given), local)
    resources, found = job.resources, []

    def note(finding: Finding) -> None:
        found.append(finding)
        if not json:
            print(f"{finding.level:8}{finding.topic:11}{finding.message}", flush=True)

    size = f"{resources.ranks} rank(s) and {resources.nodes * resources.gpus_per_node} GPU(s)"
    note(
        Finding(
            "job",
            "ok",
            f"{size} on {f'{resources.nodes} node(s)' if job.launch.executor != 'local' else 'this machine'}",
        )
    )
    for finding in [*(Finding("job", "warning", notice) for notice in notices), *run_all_checks(job, run_dir)]:
        note(finding)
    if on_cluster and all(finding.level != "error" for finding in found):
        for finding in _on_the_nodes(job):
            note(finding)
    errors = [finding for finding in found if finding.level == "error"]
    if json:
        print(files.as_json({"ok": not errors, "findings": [asdict(finding) for finding in found]}))
    if errors:
        say(f"{job_file} would not run: {', '.join(dict.fromkeys(error.topic for error in errors))}.")
        raise typer.Exit(2)


def _on_the_nodes(job: Job) -> Iterator[Finding]:
    submission = submit_new(probe_job(job), [], None, "check")
    run, status = submission.run, follow(submission, metrics=False, output=False)
    started = last_state_event([event for event in submission.state_events() if event["event"] == "attempt_started"])
    hosts = started.get("hosts", [])
    of_ranks = [host for host in hosts for _ in range(started["ranks"] // len(hosts))]
    found = list(findings_from_answers(read_answers(run.last_attempt(), of_ranks), len(hosts)))
    yield from found
    if job.command and not command_python_file(job):
        yield Finding(
            "imports", "warning", "Yours were not tested: the command names no Python file or module of its own."
        )
    if status.state != "completed" and all(finding.level != "error" for finding in found):
        why = explain(run, status)
        yield Finding("nodes", "error", f"{why.summary}. {why.advice}")
    if status.state == "completed" and all(finding.level == "ok" for finding in found):
        shutil.rmtree(run.path, ignore_errors=True)
    else:
        say(f"The ranks' logs are in {short(run.path / 'logs')}.")

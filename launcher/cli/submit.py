"""`launcher submit`."""

from dataclasses import replace
from typing import Annotated

import typer

from launcher.cli.arguments import JobFile, Overrides, RunDir, Wait
from launcher.cli.follow import announce, conclude, follow
from launcher.cli.printing import say
from launcher.launch import control
from launcher.launch import submit as submitting
from launcher.launch.fitting import cluster_needs, place
from launcher.launch.machine import Machine
from launcher.launch.preflight import problems_with
from launcher.runs.directory import Submission
from launcher.runs.state import ACTIVE
from launcher.spec.load import load_job
from launcher.spec.smoke import load_for_smoke, shrunk

SMOKE_SECONDS = 50


def submit(
    job_file: JobFile,
    overrides: Overrides = None,
    run_dir: RunDir = None,
    wait: Wait = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script and commands; start nothing.")] = False,
    local: Annotated[bool, typer.Option("--local", help="Fit the job to this machine, and skip its setup.")] = False,
    smoke: Annotated[bool, typer.Option("--smoke", help="Rehearse here, briefly, on generated data.")] = False,
) -> None:
    """Start a job on Slurm, or on this machine, and print its run directory."""
    job = (load_for_smoke if smoke else load_job)(job_file, overrides or [])
    machine = Machine.here(job)
    if dry_run and cluster_needs(job):
        machine = replace(machine, has_slurm=True)
    job, notices = place(job, machine, local or smoke)
    if smoke:
        job = shrunk(job)
    if dry_run:
        print(submitting.dry_run(job, machine, run_dir))
        for line in notices + [f"A real submission would stop here: {problem}" for problem in problems_with(job)]:
            say(line)
        return
    submission = submitting.submit_new(job, notices, run_dir)
    if smoke and job.command:
        _rehearse_command(submission)
    else:
        announce(submission, wait or smoke)


def _rehearse_command(submission: Submission) -> None:
    """A user's program cannot be made smaller, so it passes if it lasts."""
    print(submission.run.path, flush=True)
    status = follow(submission, SMOKE_SECONDS)
    if status.state in ACTIVE:
        control.cancel(submission.run)
        say(f"{status.name}: ran for {SMOKE_SECONDS} s without failing, and was stopped")
    else:
        conclude(submission, status)

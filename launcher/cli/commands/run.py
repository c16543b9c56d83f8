"""`launcher run`."""

import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

import typer

from launcher.cli.arguments import JobFile, Overrides, RunDir, Site
from launcher.cli.output.follow import conclude, follow
from launcher.errors import RequestError
from launcher.launch.checks.preflight import job_problems, raise_if_problems
from launcher.launch.command import Command, supervisor_lines
from launcher.launch.placement import fit_to_allocation
from launcher.launch.plan import SUBMISSION_VARIABLE
from launcher.launch.schedulers import current_owner, scheduler_named
from launcher.launch.submit import claim_foreground_run
from launcher.launch.supervisor.supervisor import Supervisor
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.state import SchedulerState, status_of
from launcher.spec.job import Job
from launcher.spec.parse.load import load_job

SET_UP = "LAUNCHER_SET_UP"


def run(job_file: JobFile, overrides: Overrides = None, run_dir: RunDir = None, site: Site = None) -> None:
    """Supervise a job in the allocation that this command finds, or on this machine. For your own sbatch scripts."""
    given = load_job(job_file, overrides or [], site=site)
    if given.setup_lines and SUBMISSION_VARIABLE not in os.environ and not os.environ.pop(SET_UP, None):
        _start_again_after_setup(given)
    executor = "local" if given.launch.executor == "local" else current_owner().scheduler_name
    allocation = scheduler_named(executor).allocation(given)
    if allocation.job_id is None and given.resources.nodes > 1:
        raise RequestError(
            f"This job asks for {given.resources.nodes} nodes, but this is not a Slurm allocation. "
            "Use `launcher submit`, or add resources.nodes=1."
        )
    job, notices = fit_to_allocation(given.changed(launch={"executor": executor}), allocation)
    submitted = os.environ.pop(SUBMISSION_VARIABLE, None)
    if submitted and run_dir:
        submission = Submission(RunDirectory.open(run_dir), int(submitted))
        for message in notices:
            submission.record("notice", message=message)
        Supervisor(job, allocation, submission).run()
    else:
        continued = run_dir is not None and (run_dir / "checkpoints" / "latest").exists()
        raise_if_problems(job_problems(job, fresh=not continued))
        submission = claim_foreground_run(job, run_dir, notices)
        print(submission.run.path, flush=True)
        shown = threading.Thread(target=follow, args=[submission], daemon=True)
        shown.start()
        Supervisor(job, allocation, submission).run()
        shown.join(3)
    # From the events alone: to Slurm this job is still running, and its exit status is ours to give.
    final = status_of(submission, SchedulerState("gone"))
    if submitted:  # then this goes to the submission's log, which `conclude` would quote into itself
        raise typer.Exit(int(final.state != "completed"))
    conclude(submission, final)


def _start_again_after_setup(job: Job) -> NoReturn:
    again = Command((sys.executable, "-m", "launcher", *sys.argv[1:]), Path.cwd(), {SET_UP: "1"})
    os.execvp(
        "bash",
        ["bash", "-lc", "\n".join(supervisor_lines(job.setup_lines, Path(job.workdir), again, os.environ["PATH"]))],
    )

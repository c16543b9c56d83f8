"""`launcher run`."""

import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

from typer import Exit

from launcher.cli.arguments import JobFile, Overrides, RunDir, Site
from launcher.cli.output.follow import follow, report_outcome
from launcher.errors import RequestError
from launcher.launch.checks.preflight import job_problems, raise_if_problems
from launcher.launch.command import Command, supervisor_lines
from launcher.launch.placement import fit_to_allocation
from launcher.launch.plan import SUBMISSION_VARIABLE
from launcher.launch.schedulers import current_owner, scheduler_named
from launcher.launch.submit import claim_foreground_run, record_notices
from launcher.launch.supervisor.supervisor import Supervisor
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.state import SchedulerState, status_of
from launcher.spec.job import Job
from launcher.spec.parse.load import load_job

SETUP_DONE_VARIABLE = "LAUNCHER_SET_UP"  # set when this command starts itself again after the job's `setup`


def run(job_file: JobFile, overrides: Overrides = None, run_dir: RunDir = None, site: Site = None) -> None:
    """Run a job in the foreground, in the current allocation or on this machine. Use it in your own sbatch scripts."""
    given = load_job(job_file, overrides or [], site=site)
    if given.setup_lines and SUBMISSION_VARIABLE not in os.environ and not os.environ.pop(SETUP_DONE_VARIABLE, None):
        _start_again_after_setup(given)
    scheduler_name = "local" if given.launch.executor == "local" else current_owner().scheduler_name
    allocation = scheduler_named(scheduler_name).allocation(given)
    if allocation.job_id is None and given.resources.nodes > 1:
        raise RequestError(
            f"This job asks for {given.resources.nodes} nodes, but this is not a Slurm allocation. "
            "Use `launcher submit`, or add resources.nodes=1."
        )
    job, notices = fit_to_allocation(given.changed(launch={"executor": scheduler_name}), allocation)
    submitted = os.environ.pop(SUBMISSION_VARIABLE, None)
    if submitted and run_dir:
        submission = Submission(RunDirectory.open(run_dir), int(submitted))
        record_notices(submission, notices)
        Supervisor(job, allocation, submission).run()
    else:
        has_checkpoint = run_dir is not None and (run_dir / "checkpoints" / "latest").exists()
        raise_if_problems(job_problems(job, fresh=not has_checkpoint))
        submission = claim_foreground_run(job, run_dir, notices)
        print(submission.run.path, flush=True)
        follower = threading.Thread(target=follow, args=[submission], daemon=True)
        follower.start()
        Supervisor(job, allocation, submission).run()
        follower.join(3)
    # The state comes from the events alone, because the scheduler shows this job as running until this process exits.
    final = status_of(submission, SchedulerState("gone"))
    if submitted:  # the output goes to the submission's log, and an explanation would quote that log into itself
        raise Exit(int(final.state != "completed"))
    report_outcome(submission, final)


def _start_again_after_setup(job: Job) -> NoReturn:
    """Replace this process with a login shell that runs the job's `setup`, and then this same command again."""
    again = Command((sys.executable, "-m", "launcher", *sys.argv[1:]), Path.cwd(), {SETUP_DONE_VARIABLE: "1"})
    lines = supervisor_lines(job.setup_lines, Path(job.workdir), again, os.environ["PATH"])
    os.execvp("bash", ["bash", "-lc", "\n".join(lines)])

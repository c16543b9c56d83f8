"""`launcher run`."""

import os
import threading

from launcher.cli.arguments import JobFile, Overrides, RunDir
from launcher.cli.follow import conclude, follow
from launcher.errors import RequestError
from launcher.launch import control
from launcher.launch.allocation import Allocation
from launcher.launch.fitting import fit
from launcher.launch.plan import SUBMISSION
from launcher.launch.preflight import problems_with, refuse
from launcher.launch.supervisor import Supervisor
from launcher.launch.takeover import take_over
from launcher.runs.directory import RunDirectory, Submission
from launcher.spec.load import load_job


def run(job_file: JobFile, overrides: Overrides = None, run_dir: RunDir = None) -> None:
    """Supervise a job in the allocation that this command finds, or on this machine. For your own sbatch scripts."""
    given = load_job(job_file, overrides or [])
    allocation = Allocation.found(given)
    if allocation.job_id is None and given.resources.nodes > 1:
        raise RequestError(
            f"This job asks for {given.resources.nodes} nodes, but this is not a Slurm allocation. "
            "Use `launcher submit`, or add resources.nodes=1."
        )
    job, notices = fit(given, allocation)
    if (number := os.environ.pop(SUBMISSION, None)) and run_dir:
        submission = Submission(RunDirectory.open(run_dir), int(number))
        for message in notices:
            submission.record("notice", message=message)
        Supervisor(job, allocation, submission).run()
    else:
        continued = run_dir is not None and (run_dir / "checkpoints" / "latest").exists()
        refuse(problems_with(job, fresh=not continued))
        submission = take_over(job, run_dir, notices)
        print(submission.run.path, flush=True)
        shown = threading.Thread(target=follow, args=[submission], daemon=True)
        shown.start()
        Supervisor(job, allocation, submission).run()
        shown.join(3)
    conclude(submission, control.status(submission.run))

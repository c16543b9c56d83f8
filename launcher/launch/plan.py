"""The batch script that a scheduler is given, as a pure function of the job. `--dry-run` prints the same values."""

import os
import sys
from dataclasses import dataclass

from launcher.launch.command import Command, supervisor_lines
from launcher.launch.dependencies import Dependencies
from launcher.runs.directory import Submission
from launcher.runs.snapshot import Snapshot
from launcher.spec.job import Job

SUBMISSION_VARIABLE = "LAUNCHER_SUBMISSION"  # tells `launcher run` the number of the submission that started it


@dataclass(frozen=True)
class Plan:
    """One submission, ready for a scheduler."""

    job: Job
    submission: Submission
    lines: list[str]  # the body of a bash script that runs the job's `setup` and then becomes the supervisor
    dependencies: Dependencies  # the runs that must complete first

    @property
    def needs_login_shell(self) -> bool:
        return bool(self.job.setup_lines)  # only a login shell defines `module` and `conda`

    @property
    def shebang(self) -> str:
        return "#!/bin/bash -l" if self.needs_login_shell else "#!/bin/bash"


def make_plan(job: Job, submission: Submission, snapshot: Snapshot, dependencies: Dependencies) -> Plan:
    """Plan the script that starts the supervisor from the run's snapshot, with the Python and PATH of this process."""
    run = submission.run
    argv = (sys.executable, "-m", "launcher", "run", str(run.job_file), "--run-dir", str(run.path))
    supervisor = Command(argv, run.code, {SUBMISSION_VARIABLE: str(submission.number)})
    failure_file = submission.setup_failure_file
    lines = supervisor_lines(job.setup_lines, snapshot.start, supervisor, os.environ["PATH"], failure_file)
    # The time limit's warning would kill the script before the supervisor has set up its handler.
    return Plan(job, submission, ["trap '' USR2", *lines], dependencies)

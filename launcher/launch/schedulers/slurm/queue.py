"""Finding the Slurm jobs of runs. A job id is not enough, because ids wrap and are reused."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.launch.schedulers.slurm.commands import call, parse_state, unavailable
from launcher.runs.owner import Owner
from launcher.runs.state import ACTIVE_STATES, SchedulerState

SEPARATOR = "\x1f"  # No path or reason holds this control character.
COLUMNS = ("JobArrayID", "State", "Reason", "RestartCnt", "SubmitTime", "StartTime", "EndTime", "Command", "StdOut")
CLOCK_SLACK_SECONDS = 5  # how far the clocks of a node and the controller may differ
# What the first release's jobs show in place of a submission's id: the name of their script.
FIRST_RELEASE_MARK = ".submission_file_"


@dataclass(frozen=True)
class QueuedJob:
    """One row of squeue. The times are in Unix seconds, or a word such as `N/A`."""

    job_id: str
    state: str
    reason: str
    restarts: str
    submitted: str
    start: str
    end: str
    script: str
    output: str

    def belongs_to(self, owner: Owner) -> bool:
        """Return whether this job, which has the owner's job id, is that owner's job and not a later one."""
        if owner.is_batch_job:
            # The mark is in both paths, because a site's wrapper may copy the script and a user may set the output.
            return (owner.submission_id or FIRST_RELEASE_MARK) in self.script + self.output
        # The user's own job carries no mark, but it was submitted before the run was. A requeue resets that time.
        was_requeued = int(self.restarts) > owner.restarts
        return was_requeued or not owner.claimed or int(self.submitted) <= owner.claimed + CLOCK_SLACK_SECONDS

    @property
    def run_path(self) -> str:
        """The run directory that holds the job's output file."""
        path = self.output.split("%%")
        path = [part.replace("%a", self.job_id.partition("_")[2]) for part in path]
        return os.path.realpath("%".join(path).rpartition("/submissions/")[0])


def find_jobs(owners: Sequence[Owner]) -> list[QueuedJob | None]:
    """Return the job of each owner, or None if Slurm has none. Raise SchedulerUnavailableError if Slurm is silent.

    An owner without a job id, such as one whose sbatch timed out, is looked for by its submission's id.
    """
    only = [f"--jobs={_array_ids(owners)}"] if all(owner.job_id for owner in owners) else []
    layout = ",".join(f"{column}:{SEPARATOR}" for column in COLUMNS)
    answer = call("squeue", "--noheader", "--all", "--states=all", "--array", *only, f"--Format={layout}")
    if answer.returncode and "Invalid job id" not in answer.stderr:
        raise unavailable(answer)
    rows = (line.split(SEPARATOR)[:-1] for line in answer.stdout.split("\n"))
    jobs = {row[0]: QueuedJob(*row) for row in rows if len(row) == len(COLUMNS)}
    sought = {owner.submission_id for owner in owners if owner.submission_id and not owner.job_id}
    marked = {
        (mark, job.run_path if "_" in job.job_id else None): job
        for job in reversed(jobs.values())
        for mark in sought
        if mark in job.script + job.output
    }

    def job_of(owner: Owner) -> QueuedJob | None:
        if not owner.job_id:
            return marked.get((str(owner.submission_id), None)) or marked.get(
                (str(owner.submission_id), owner.run_path)
            )
        return job if (job := jobs.get(owner.job_id)) and job.belongs_to(owner) else None

    return list(map(job_of, owners))


def past_states(owners: Sequence[Owner]) -> dict[Owner, SchedulerState]:
    """Return how the owners' jobs ended, for those that sacct remembers. Many sites have no sacct."""
    layout = ("--noheader", "--parsable2", "--allocations", "--format=JobID,State,SubmitLine")
    lines = call("sacct", *layout, f"--jobs={_array_ids(owners)}").stdout.splitlines() if owners else []
    rows = {row[0]: row[1:] for line in lines if len(row := line.split("|", 2)) == 3}
    states = {}
    for owner in owners:
        state, command = rows.get(str(owner.job_id), ("", ""))
        if state and (not owner.is_batch_job or (owner.submission_id or FIRST_RELEASE_MARK) in command):
            states[owner] = parse_state(state)
    # The database can lag, or miss an end altogether. The controller is right that the job is over.
    return {owner: state for owner, state in states.items() if state.state not in ACTIVE_STATES}


def _array_ids(owners: Sequence[Owner]) -> str:
    """Return the owners' job ids as a list for `--jobs`, with one id for all the tasks of an array."""
    return ",".join({str(owner.job_id).partition("_")[0] for owner in owners})

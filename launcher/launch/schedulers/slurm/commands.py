"""Running Slurm's commands, and reading their answers."""

import os
import re
import subprocess
import time
from typing import Literal

from launcher.errors import Cause
from launcher.runs.failures.diagnosis import Interruption
from launcher.runs.state import SchedulerState

PENDING_STATES = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD")
FAILED_STATES: dict[str, tuple[str, Cause | None]] = {
    "FAILED": ("its Slurm job failed", None),
    "TIMEOUT": ("it reached its time limit", "time_limit"),
    "DEADLINE": ("it missed its deadline", None),
    "NODE_FAIL": ("one of its nodes failed", "lost_node"),
    "BOOT_FAIL": ("one of its nodes did not boot", "lost_node"),
    "OUT_OF_MEMORY": ("it ran out of memory", "host_out_of_memory"),
    "PREEMPTED": ("it was preempted", "preempted"),
}


def call(*argv: str) -> subprocess.CompletedProcess[str]:
    """Run a Slurm command and capture its output. A command that is missing or takes a minute has status 127."""
    # A user's SQUEUE_PARTITION and the like would filter the answer.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))}
    try:
        return subprocess.run(argv, capture_output=True, text=True, timeout=60, env=env, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 127, "", str(error))


def call_with_retries(*argv: str) -> subprocess.CompletedProcess[str]:
    """Run a Slurm command, up to three times while the controller is too busy, as it is when it preempts many jobs."""
    for pause in (1, 4):
        result = call(*argv)
        if not re.search("(?i)timed out|unable to contact|temporarily|zero bytes", result.stderr):
            return result
        time.sleep(pause)
    return call(*argv)


def rows(table: str) -> list[list[str]]:
    """Split a command's output into rows, whose columns are separated by `|`."""
    return [line.strip().split("|") for line in table.splitlines() if "|" in line]


def host_names(host_list: str) -> list[str]:
    """Expand a Slurm host list, such as `a[01-03],b5`."""
    return subprocess.check_output(["scontrol", "show", "hostnames", host_list], text=True).split()


def parse_state(state: str, reason: str = "None") -> SchedulerState:
    """Translate a job's state and reason, as squeue or sacct prints them."""
    state = state.split()[0].rstrip("+")  # as in "CANCELLED by 123"
    if state in PENDING_STATES:
        return SchedulerState("pending", None if reason == "None" else reason)
    if state in FAILED_STATES:
        return SchedulerState("failed", *FAILED_STATES[state])
    if state == "CANCELLED":
        return SchedulerState("cancelled")
    return SchedulerState("completed" if state == "COMPLETED" else "running")


def parse_interruption(shown: str, restarts: int) -> Interruption | Literal["unknown"] | None:
    """Return why Slurm is ending a job, from what `scontrol show job` printed. The state alone says only COMPLETING.

    `restarts` is how often the job had been requeued when it last started.
    """
    fields = dict(reversed(re.findall(r"\b(JobState|Reason|Restarts|StartTime|PreemptTime)=(\S+)", shown)))
    if "JobState" not in fields:
        return "unknown"
    preempted_at = fields.get("PreemptTime", "None")
    if fields["JobState"] in ("RUNNING", "SUSPENDED"):  # a preempted job is still RUNNING during its GraceTime
        return "preempted" if preempted_at != "None" and preempted_at >= fields["StartTime"] else None
    if fields["Reason"] == "TimeLimit":
        return "time_limit"
    requeued = fields["JobState"] == "PENDING" or int(fields["Restarts"]) > restarts
    return "preempted" if requeued or preempted_at != "None" else "cancelled"

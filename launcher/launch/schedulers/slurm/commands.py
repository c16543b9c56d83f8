"""Asking Slurm about a job, and telling it to end one."""

import os
import re
import subprocess
import time
from collections.abc import Collection
from typing import Literal

from launcher.runs.failures.diagnosis import Interruption
from launcher.runs.state import ACTIVE, SchedulerState

UNASKED = "Slurm could not be asked"
PENDING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD")
FAILED = {
    "FAILED": "its Slurm job failed",
    "TIMEOUT": "it reached its time limit",
    "DEADLINE": "it missed its deadline",
    "NODE_FAIL": "one of its nodes failed",
    "BOOT_FAIL": "one of its nodes did not boot",
    "OUT_OF_MEMORY": "it ran out of memory",
    "PREEMPTED": "it was preempted",
}


def call(*argv: str) -> subprocess.CompletedProcess[str]:
    # A user's SQUEUE_PARTITION and the like would filter the answer.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_", "SINFO_"))}
    try:
        return subprocess.run(argv, capture_output=True, text=True, timeout=60, env=env, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 127, "", str(error))


def view_from(state: str, reason: str = "None") -> SchedulerState:
    state = state.split()[0].rstrip("+")  # as in "CANCELLED by 123"
    if state in PENDING:
        return SchedulerState("pending", None if reason == "None" else reason)
    if state in FAILED:
        return SchedulerState("failed", FAILED[state])
    if state == "CANCELLED":
        return SchedulerState("cancelled")
    return SchedulerState("completed" if state == "COMPLETED" else "running")


def views_of(job_ids: Collection[str]) -> dict[str, SchedulerState]:
    """In two calls at most. The controller remembers a job for minutes after its end; any `sacct`, for longer."""
    if not job_ids:
        return {}
    queue = call("squeue", "--noheader", "--states=all", "--array", f"--jobs={','.join(job_ids)}", "--format=%i|%T|%r")
    if queue.returncode and "Invalid job id" not in queue.stderr:
        return dict.fromkeys(job_ids, SchedulerState("unknown", f"{UNASKED}: {queue.stderr.strip()}"))
    views = {row[0]: view_from(*row[1:3]) for row in rows(queue.stdout)}
    if forgotten := ",".join(job_id for job_id in job_ids if job_id not in views):
        past = call(
            "sacct", "--noheader", "--parsable2", "--allocations", f"--jobs={forgotten}", "--format=JobID,State"
        )
        remembered = {job_id: view_from(state) for job_id, state in rows(past.stdout)}
        # The database can lag, or miss an end altogether. The controller is right that the job is over.
        views = {job_id: view for job_id, view in remembered.items() if view.state not in ACTIVE} | views
    return {job_id: views.get(job_id, SchedulerState("gone")) for job_id in job_ids}


def rows(table: str) -> list[list[str]]:
    return [line.strip().split("|") for line in table.splitlines() if "|" in line]


def expected_start(job_id: str) -> str | None:
    start = call("squeue", "--noheader", f"--jobs={job_id}", "--format=%S").stdout.strip()
    return start if start[:1].isdecimal() else None


def pass_on_dependents(old: str, new: str) -> None:
    """Jobs that wait for `old` wait for `new` instead."""
    mention = re.compile(rf"(?<=afterok:){old}(?![\d_])")
    for job_id, wait in rows(call("squeue", "--noheader", "--me", "--states=pending", "--format=%i|%E").stdout):
        if mention.search(wait):
            dependency = re.sub(r"\(\w+\)", "", mention.sub(new, wait))  # as in afterok:12(unfulfilled)
            call("scontrol", "update", f"JobId={re.sub(r'%[0-9]+', '', job_id)}", f"Dependency={dependency}")


def _persistently(*argv: str) -> subprocess.CompletedProcess[str]:
    """A controller that is preempting many jobs is a busy one."""
    for pause in (1, 4):
        result = call(*argv)
        if not re.search("(?i)timed out|unable to contact|temporarily|zero bytes", result.stderr):
            return result
        time.sleep(pause)
    return call(*argv)


def interruption_of(job_id: str) -> Interruption | Literal["unknown"] | None:
    """From inside a job: why Slurm is ending it, if it is. Its state says only COMPLETING."""
    shown = _persistently("scontrol", "--oneliner", "show", "job", job_id).stdout
    return ending_from(shown, int(os.environ.get("SLURM_RESTART_COUNT", 0)))


def ending_from(shown: str, restarts: int) -> Interruption | Literal["unknown"] | None:
    about = dict(reversed(re.findall(r"\b(JobState|Reason|Restarts|StartTime|PreemptTime)=(\S+)", shown)))
    if "JobState" not in about:
        return "unknown"
    preempted_at = about.get("PreemptTime", "None")
    if about["JobState"] in ("RUNNING", "SUSPENDED"):  # as it still is during a GraceTime
        return "preempted" if preempted_at != "None" and preempted_at >= about["StartTime"] else None
    if about["Reason"] == "TimeLimit":
        return "time_limit"
    requeued = about["JobState"] == "PENDING" or int(about["Restarts"]) > restarts
    return "preempted" if requeued or preempted_at != "None" else "cancelled"


def requeue(job_id: str) -> None:
    """Slurm refuses if it has already done so itself, which is as good."""
    _persistently("scontrol", "requeue", job_id)


def try_out(script: str, hidden: list[str]) -> tuple[bool, str]:
    """Whether Slurm could run the job, and what it said. Nothing is queued."""
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(["sbatch", "--test-only"], input=script.encode(), env=env, capture_output=True)
    return not done.returncode, done.stderr.decode(errors="replace").strip()


def host_names(host_list: str) -> list[str]:
    return subprocess.check_output(["scontrol", "show", "hostnames", host_list], text=True).split()


def _one_task_a_node(hosts: list[str]) -> list[str]:
    return [
        "srun",
        f"--nodes={len(hosts)}",
        f"--ntasks={len(hosts)}",
        "--ntasks-per-node=1",
        "--overlap",
        "--export=ALL",
    ]


def on_each_node(hosts: list[str], command: list[str]) -> bool:
    """Run `command` once on every node of this allocation. Returns whether it succeeded on all."""
    return not subprocess.run([*_one_task_a_node(hosts), *command], stdin=subprocess.DEVNULL, stdout=2).returncode


def silent_nodes(hosts: list[str], command: list[str], seconds: float) -> list[str]:
    """The same, but returns the nodes on which it did not get to run. This one is known to be alive."""
    argv = [*_one_task_a_node(hosts), "/bin/sh", "-c", '"$@"; echo "$SLURMD_NODENAME"', "-", *command]
    try:
        answers = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds).stdout
        if not answers:
            return []  # srun itself was refused, which says nothing of the nodes
    except subprocess.TimeoutExpired as late:
        answers = late.stdout or b""
    alive = {os.environ.get("SLURMD_NODENAME"), *answers.decode().split()}
    return [host for host in hosts if host not in alive]


def failed_nodes(said_by_srun: list[str]) -> list[str]:
    lists = re.findall(r"srun: error: Node failure on (\S+)", "\n".join(said_by_srun))
    return host_names(",".join(lists)) if lists else []


def cancel(*job_ids: str) -> str | None:
    """What went wrong, if anything."""
    result = call("scancel", *job_ids)
    return result.stderr.strip() if result.returncode else None


def wake_supervisor(job_id: str) -> None:
    """TERM for the batch script alone, which by now is the supervisor."""
    call("scancel", "--batch", "--signal=TERM", job_id)

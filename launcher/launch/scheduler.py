"""Asking Slurm about a job, and telling it to end one."""

import os
import subprocess

from launcher.runs.state import View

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


def _call(*argv: str) -> subprocess.CompletedProcess[str]:
    # A user's SQUEUE_PARTITION and the like would filter the answer.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        return subprocess.run(argv, capture_output=True, text=True, timeout=60, env=env, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 127, "", str(error))


def view_from(state: str, reason: str = "None") -> View:
    state = state.split()[0].rstrip("+")  # as in "CANCELLED by 123"
    if state in PENDING:
        return View("pending", None if reason == "None" else reason)
    if state in FAILED:
        return View("failed", FAILED[state])
    if state == "CANCELLED":
        return View("cancelled")
    return View("completed" if state == "COMPLETED" else "running")


def view_of(job_id: str) -> View:
    """The controller remembers a job for some minutes after its end; `sacct`, where there is one, for longer."""
    queue = _call("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%r")
    if queue.stdout.strip():
        return view_from(*queue.stdout.strip().splitlines()[0].split("|", 1))
    if queue.returncode and "Invalid job id" not in queue.stderr:
        return View("unknown", f"Slurm could not be asked: {queue.stderr.strip()}")
    states = _call("sacct", "--noheader", "--parsable2", "--allocations", f"--jobs={job_id}", "--format=State").stdout
    view = view_from(states.strip().splitlines()[-1]) if states.strip() else View("gone")
    # The database can lag, or miss an end altogether. The controller is right that the job is over.
    return View("gone") if view.state in ("pending", "running") else view


def reached_time_limit(job_id: str) -> bool:
    return "TimeLimit" in _call("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%r").stdout


def host_names(host_list: str) -> list[str]:
    return subprocess.check_output(["scontrol", "show", "hostnames", host_list], text=True).split()


def on_each_node(nodes: int, command: list[str], seconds: float | None = None) -> bool:
    """Run `command` once on every node of this allocation. Returns whether it succeeded on all."""
    step = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--overlap", "--export=ALL"]
    try:
        return not subprocess.run([*step, *command], stdin=subprocess.DEVNULL, stdout=2, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return False


def cancel(job_id: str) -> str | None:
    """What went wrong, if anything."""
    result = _call("scancel", job_id)
    return result.stderr.strip() if result.returncode else None


def wake_supervisor(job_id: str) -> None:
    """TERM for the batch script alone, which by now is the supervisor."""
    _call("scancel", "--batch", "--signal=TERM", job_id)

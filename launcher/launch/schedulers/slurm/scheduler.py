"""Slurm, as a `Scheduler`.

The module `sbatch` is imported only where it is used, because importing submitit is a fifth of a command's start-up.
"""

import os
import re
import time
from collections.abc import Sequence
from typing import Literal

from launcher.errors import RequestError
from launcher.launch.allocation import Allocation
from launcher.launch.checks.finding import Finding
from launcher.launch.plan import Plan
from launcher.launch.schedulers.scheduler import Scheduler
from launcher.launch.schedulers.slurm import srun
from launcher.launch.schedulers.slurm.batch_scripts import BatchScript, job_arrays, sbatch_options, script_for
from launcher.launch.schedulers.slurm.commands import (
    call,
    call_with_retries,
    host_names,
    parse_interruption,
    parse_state,
    rows,
)
from launcher.launch.schedulers.slurm.partitions import partition_problems, read_partitions, remedy_for
from launcher.rendezvous import node_address
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.failures.diagnosis import Interruption
from launcher.runs.owner import Owner
from launcher.runs.state import ACTIVE_STATES, SchedulerState
from launcher.spec.job import Job

# What sbatch says of a job that fits, but not on the nodes that are up now.
NODES_UNAVAILABLE = re.compile(r"(?i)nodes? (configuration is )?not available|not available now|nodes are busy")
# A summary and advice for each reason that squeue gives for a pending job. The keys are patterns.
PENDING_REASONS = {
    "Priority": ("other jobs are ahead of it", "Wait. A shorter resources.time lets Slurm fit it into a gap."),
    "Resources": ("it is next, but its nodes are busy", "Wait, or ask for fewer nodes, GPUs or memory."),
    "DependencyNever": ("the job that it waits for has failed", "Cancel it, resume that run, and then this one."),
    "Dependency": ("it waits for another run to complete", "See how that run is doing with `ls`."),
    "JobArrayTaskLimit": ("its sweep runs only so many at once", "Wait: it starts when another ends."),
    "BeginTime": ("its start time has not come", "Wait. Slurm also holds a requeued job for two minutes."),
    "JobHeldAdmin": ("an administrator holds it", "Ask them why."),
    "(?i)held|hold": ("it is held", "Release it with `scontrol release {job_id}`."),
    "PartitionTimeLimit|MaxWall": ("it asks for more time than is allowed", "Cancel it; lower resources.time."),
    "PartitionNodeLimit|PartitionConfig|BadConstraints|PerJob|PerNode": (
        "it asks for more than is allowed, and may never start",
        "Cancel it, and see what `check` says of its resources.",
    ),
    "ReqNodeNotAvail|Nodes required|NodeDown|Partition(Down|Inactive)|Reservation": (
        "its nodes are down, drained or reserved",
        "See `sinfo -R`. Before maintenance, a shorter resources.time may still fit.",
    ),
    "Invalid(Account|QOS)|NotAllowed": ("its account or QOS may not run there", "Cancel it; correct slurm.account."),
    "QOS|Assoc": ("you or your account are at a limit", "It starts when other jobs end. See `sacctmgr show qos`."),
}


class SlurmScheduler(Scheduler):
    title, submit_program = "Slurm", "sbatch"
    starter_problems = staticmethod(srun.mpi_problems)
    rank_commands = staticmethod(srun.rank_commands)
    run_on_nodes = staticmethod(srun.run_on_nodes)

    def check(self, job: Job, before_submit: bool = False) -> list[Finding]:
        # Plain sbatch queues some jobs that can never start, such as one over its partition's time limit.
        accepted, answer = _test_only(job)
        if accepted:
            start = re.search(r"to start at (\S+) .* in partition (\S+)", answer)
            estimate = f"; it would start by {start[1]} in {start[2]}" if start else ""
            return [Finding("slurm", "ok", f"accepted{estimate}")]
        answer = " ".join(dict.fromkeys(re.sub(r"^sbatch: (error: )?", "", line) for line in answer.splitlines()))
        if problems := partition_problems(job, read_partitions()):
            return [Finding("slurm", "error", problem) for problem in problems]
        if NODES_UNAVAILABLE.search(answer):
            message = f"Slurm could not place the job now ({answer}). See `sinfo -R`, and slurm.options."
            return [Finding("slurm", "warning", message)]
        message = f"Slurm says: {answer}. {remedy_for(answer)}"
        return [Finding("slurm", "warning" if before_submit else "error", message)]

    def render(self, plan: Plan) -> str:
        from launcher.launch.schedulers.slurm import sbatch

        return sbatch.render(script_for(plan))

    def render_sweep(self, plans: Sequence[Plan], at_once: int | None) -> list[str]:
        from launcher.launch.schedulers.slurm import sbatch

        return [sbatch.render(array) for array, _ in job_arrays(plans, at_once)]

    def submit(self, plan: Plan) -> None:
        from launcher.launch.schedulers.slurm import sbatch

        plan.submission.set_owner(Owner(sbatch.submit(script_for(plan)), scheduler="slurm"))

    def submit_sweep(self, plans: Sequence[Plan], at_once: int | None) -> None:
        """Queue every run of the sweep, as job arrays. If Slurm refuses one array, cancel the others."""
        from launcher.launch.schedulers.slurm import sbatch

        array_ids: list[str] = []
        try:
            for array, submissions in job_arrays(plans, at_once):
                # Slurm applies `at_once` within one array, so several arrays must take turns.
                array_ids.append(sbatch.submit(array.after("afterany", array_ids[-1:] if at_once else [])))
                for submission in submissions:
                    submission.set_owner(Owner(f"{array_ids[-1]}_{submission.run.path.name}", scheduler="slurm"))
        except RequestError:
            for array_id in array_ids:
                call("scancel", array_id)
            raise

    def states(self, owners: Sequence[Owner]) -> list[SchedulerState]:
        """Ask squeue, which remembers a job for minutes after its end, and then sacct about the jobs that are left."""
        job_ids = [str(owner.job_id) for owner in owners]
        jobs = f"--jobs={','.join(set(job_ids))}"
        queue = call("squeue", "--noheader", "--states=all", "--array", jobs, "--format=%i|%T|%r")
        if queue.returncode and "Invalid job id" not in queue.stderr:
            reason = f"Slurm could not be asked: {queue.stderr.strip()}"
            return [SchedulerState("unknown", reason, scheduler_is_down=True)] * len(owners)
        states = {row[0]: parse_state(*row[1:3]) for row in rows(queue.stdout)}
        if forgotten := ",".join(set(job_ids) - states.keys()):
            layout = ("--noheader", "--parsable2", "--allocations", "--format=JobID,State")
            past = call("sacct", *layout, f"--jobs={forgotten}")
            remembered = {job_id: parse_state(state) for job_id, state in rows(past.stdout)}
            # The database can lag, or miss an end altogether. The controller is right that the job is over.
            states = {
                job_id: state for job_id, state in remembered.items() if state.state not in ACTIVE_STATES
            } | states
        return [states.get(job_id, SchedulerState("gone")) for job_id in job_ids]

    def explain_wait(self, submission: Submission, reason: str | None) -> tuple[str, str]:
        job_id = str(submission.owner().job_id)
        summary, advice = super().explain_wait(submission, None)
        if reason:
            unknown = ("the launcher does not know Slurm's reason", "`man squeue` lists the reasons.")
            matches = (texts for pattern, texts in PENDING_REASONS.items() if re.search(pattern, reason))
            summary, advice = next(matches, unknown)
            summary += f" ({reason})"
        if (start := call("squeue", "--noheader", f"--jobs={job_id}", "--format=%S").stdout.strip())[:1].isdecimal():
            summary += f". Slurm expects it to start at {start}"
        return summary, advice.replace("{job_id}", job_id)

    def cancel(self, owners: Sequence[Owner]) -> str | None:
        result = call("scancel", *(str(owner.job_id) for owner in owners))
        return result.stderr.strip() if result.returncode else None

    def signal_supervisor(self, owner: Owner) -> None:
        call("scancel", "--batch", "--signal=TERM", str(owner.job_id))  # the batch script has become the supervisor

    def current_job(self) -> Owner | None:
        # An array task is named like 12_3, because one task's SLURM_JOB_ID is the array's own and stands for them all.
        array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        job_id = f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")
        return Owner(job_id, restarts=_restarts()) if job_id else None

    def allocation(self, job: Job) -> Allocation:
        current, this_host = self.current_job(), os.environ.get("SLURMD_NODENAME")
        hosts = host_names(os.environ["SLURM_JOB_NODELIST"])
        cpus = min(map(int, re.findall(r"(?:^|,)(\d+)", os.environ["SLURM_JOB_CPUS_PER_NODE"])))  # like 72(x2),36
        # The shell of an salloc is not on a node and is not told about GPUs, so there the job's own count is used.
        gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 0 if this_host else job.resources.gpus_per_node))
        return Allocation(current.job_id if current else None, hosts, gpus, cpus, this_host, node_address(hosts[0]))

    def failed_nodes(self, starter_log: list[str]) -> list[str]:
        host_lists = re.findall(r"srun: error: Node failure on (\S+)", "\n".join(starter_log))
        return host_names(",".join(host_lists)) if host_lists else []

    def interruption(self, job_id: str) -> Interruption | Literal["unknown"] | None:
        shown = call_with_retries("scontrol", "--oneliner", "show", "job", job_id)
        return parse_interruption(shown.stdout, _restarts())

    def requeue(self, job_id: str, after_lost_node: bool) -> None:
        call_with_retries("scontrol", "requeue", job_id)  # Slurm refuses if it has requeued the job itself
        if after_lost_node:
            # If Slurm now sets that node down, it starts the job again as soon as this process has gone. Within
            # the second of the requeue, the nodes mistake the new credential for the revoked one, and the job fails.
            time.sleep(2)

    def excluding_node(self, job: Job, node: str) -> Job | None:
        # The job has started once, so whatever it waited for is over.
        options = {key: value for key, value in job.slurm.options.items() if key not in ("dependency", "begin", "hold")}
        options["exclude"] = ",".join(filter(None, [options.get("exclude"), node]))
        job = job.changed(slurm={"options": options})
        return job if _test_only(job)[0] else None

    def transfer_dependents(self, old_job_id: str, new_job_id: str) -> None:
        mention = re.compile(rf"(?<=afterok:){old_job_id}(?![\d_])")
        for job_id, wait in rows(call("squeue", "--noheader", "--me", "--states=pending", "--format=%i|%E").stdout):
            if mention.search(wait):
                dependency = re.sub(r"\(\w+\)", "", mention.sub(new_job_id, wait))  # as in afterok:12(unfulfilled)
                call("scontrol", "update", f"JobId={re.sub(r'%[0-9]+', '', job_id)}", f"Dependency={dependency}")


def _test_only(job: Job) -> tuple[bool, str]:
    """Return whether Slurm would accept the resources of `job`, and what `sbatch --test-only` printed."""
    from launcher.launch.schedulers.slurm import sbatch

    options = sbatch_options(job, Submission(RunDirectory.with_unused_name(job), 1))
    return sbatch.test_only(BatchScript("#!/bin/bash", options, ["true"]))


def _restarts() -> int:
    """Return how often Slurm had requeued the current job when the job last started."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))

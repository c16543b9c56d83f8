"""What is handed to an executor, as a pure function of the job. `--dry-run` prints these very values."""

from dataclasses import dataclass

from launcher.launch.command import Command, supervisor_lines
from launcher.runs.directory import Submission
from launcher.runs.snapshot import Code
from launcher.spec.fields import SWITCHES
from launcher.spec.job import Job
from launcher.spec.units import format_memory

SUBMISSION = "LAUNCHER_SUBMISSION"


@dataclass(frozen=True)
class Plan:
    """A bash script that becomes the supervisor."""

    login: bool
    lines: list[str]
    options: dict[str, str | bool]  # for sbatch; True is an option without a value

    @property
    def shebang(self) -> str:
        return "#!/bin/bash -l" if self.login else "#!/bin/bash"


def plan(job: Job, submission: Submission, code: Code, python: str, path: str) -> Plan:
    run = submission.run
    argv = (python, "-m", "launcher", "run", str(run.job_file), "--run-dir", str(run.path))
    supervisor = Command(argv, run.code, {SUBMISSION: str(submission.number)})
    options = sbatch_options(job, submission) if job.launch.executor == "slurm" else {}
    lines = supervisor_lines(job.setup, code.start, supervisor, path)
    # Until the supervisor listens for the time limit's warning, that would kill it.
    return Plan(bool(job.setup), ["trap '' USR2", *lines], options)


def sbatch_options(job: Job, submission: Submission) -> dict[str, str | bool]:
    resources = job.resources
    extra = {name.lower().replace("_", "-"): value for name, value in job.slurm.options.items()}
    # Some sites take only --gres. Not --gpus-per-task: that hides a node's other GPUs from NCCL.
    wants_gpus = resources.gpus_per_node and "gpu" not in extra.get("gres", "")
    options = {
        "job-name": job.name,
        "nodes": resources.nodes,
        "ntasks-per-node": resources.local_ranks,
        "cpus-per-task": resources.slurm_cpus,
        "gpus-per-node": f"{resources.gpu_type or ''}:{resources.gpus_per_node}".lstrip(":") if wants_gpus else None,
        "mem": None if resources.memory_per_node is None else format_memory(resources.memory_per_node),
        "time": resources.time,
        "partition": job.slurm.partition,
        "account": job.slurm.account,
        # B: to the supervisor alone. Slurm sends it at once if the lead is longer than the job.
        "signal": f"B:USR2@{round(min(job.launch.stop_timeout + 30, (resources.time or 4000) * 15))}",
        "output": str(submission.log).replace("%", "%%"),
    }
    switches = {name: SWITCHES[value.lower()] for name, value in extra.items() if value.lower() in SWITCHES}
    # A command that is not resumable would start over, on top of its own output.
    switches["requeue" if job.resumable else "no-requeue"] = True
    values = {name: str(value) for name, value in (options | extra).items() if value is not None}
    return {name: value for name, value in (values | switches).items() if value is not False}

"""What is handed to an executor, as a pure function of the job. `--dry-run` prints these very values."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.launch.command import Command, supervisor_lines
from launcher.runs.directory import Submission
from launcher.runs.snapshot import Snapshot
from launcher.spec.job import Job
from launcher.spec.options.fields import SWITCHES
from launcher.spec.parse.units import format_memory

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

    def after(self, kind: str, job_ids: Sequence[str]) -> "Plan":
        if not job_ids:
            return self
        waits = ",".join(map(str, filter(None, [self.options.get("dependency"), ":".join([kind, *job_ids])])))
        # Or it would sit in the queue for ever, once that job has failed.
        return replace(self, options={"kill-on-invalid-dep": "yes"} | self.options | {"dependency": waits})


Planned = tuple[Plan, Submission]


def arrays(members: Sequence[Planned], at_once: int | None) -> list[tuple[Plan, list[Submission]]]:
    """The runs of a sweep as one Slurm array, or as several if they ask Slurm for different things."""
    groups: dict[str, list[Planned]] = {}
    for one, submission in members:
        shared = {name: value for name, value in one.options.items() if name not in ("job-name", "output")}
        groups.setdefault(repr((shared, one.login, submission.number)), []).append((one, submission))
    return [(_array(group, at_once), [submission for _, submission in group]) for group in groups.values()]


def _array(members: Sequence[Planned], at_once: int | None) -> Plan:
    first, submission = members[0]
    sweep, numbers = submission.run.path.parent, [int(member.run.path.name) for _, member in members]
    script, log = (file.relative_to(submission.run.path) for file in (submission.script, submission.log))
    whole = numbers == list(range(len(numbers)))
    options = {
        "job-name": str(first.options["job-name"]).rpartition("-")[0] or sweep.name,
        "array": (f"0-{numbers[-1]}" if whole else ",".join(map(str, numbers))) + (f"%{at_once}" if at_once else ""),
        "output": f"{str(sweep).replace('%', '%%')}/%a/{log}",
    }
    line = f'. {shlex.quote(str(sweep))}/"$SLURM_ARRAY_TASK_ID"/{script}'
    return Plan(first.login, [line], first.options | options)


def plan(job: Job, submission: Submission, code: Snapshot, python: str, path: str) -> Plan:
    run = submission.run
    argv = (python, "-m", "launcher", "run", str(run.job_file), "--run-dir", str(run.path))
    supervisor = Command(argv, run.code, {SUBMISSION: str(submission.number)})
    options = sbatch_options(job, submission) if job.launch.executor == "slurm" else {}
    lines = supervisor_lines(job.setup_lines, code.start, supervisor, path)
    # Until the supervisor listens for the time limit's warning, that would kill it.
    return Plan(bool(job.setup_lines), ["trap '' USR2", *lines], options)


def sbatch_options(job: Job, submission: Submission) -> dict[str, str | bool]:
    resources = job.resources
    extra = {name.lower().replace("_", "-"): value for name, value in job.slurm.options.items()}
    # Some sites take only --gres. Not --gpus-per-task: that hides a node's other GPUs from NCCL.
    wants_gpus = resources.gpus_per_node and "gpu" not in extra.get("gres", "")
    gpus = f"{resources.gpu_type or ''}:{resources.gpus_per_node}".lstrip(":") if wants_gpus else None
    if gpus and job.slurm.gpu_flag == "gres":
        extra["gres"], gpus = ",".join(filter(None, [f"gpu:{gpus}", extra.get("gres")])), None
    # Slurm keeps the values of these itself, outside the script.
    if job.pass_env and (exported := extra.get("export", "ALL")).upper() != "ALL":
        extra["export"] = ",".join([*([] if exported.upper() in ("NONE", "NIL") else [exported]), *job.pass_env])
    elif job.pass_env:
        extra["export"] = "ALL"  # whatever the site's SBATCH_EXPORT says
    options = {
        "job-name": job.name,
        "nodes": resources.nodes,
        "ntasks-per-node": resources.local_ranks,
        "cpus-per-task": resources.slurm_cpus,
        "gpus-per-node": gpus,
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

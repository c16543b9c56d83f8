"""The batch scripts and job arrays that Slurm is given, as pure functions of the plans."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.launch.plan import Plan
from launcher.runs.directory import Submission
from launcher.spec.job import Job
from launcher.spec.options.fields import BOOLEAN_WORDS
from launcher.spec.parse.units import format_memory

Options = dict[str, str | bool]  # by their long names; True is an option that takes no value


@dataclass(frozen=True)
class BatchScript:
    shebang: str
    options: Options
    lines: list[str]

    def after(self, kind: str, job_ids: Sequence[str]) -> "BatchScript":
        """Return the script with a dependency on `job_ids`, whose `kind` is `afterok` or `afterany`."""
        if not job_ids:
            return self
        waits = ",".join(map(str, filter(None, [self.options.get("dependency"), ":".join([kind, *job_ids])])))
        # Without kill-on-invalid-dep, a job whose dependency has failed stays in the queue for ever.
        return replace(self, options={"kill-on-invalid-dep": "yes"} | self.options | {"dependency": waits})


def script_for(plan: Plan) -> BatchScript:
    script = BatchScript(plan.shebang, sbatch_options(plan.job, plan.submission), plan.lines)
    return script.after("afterok", plan.dependencies.job_ids())


def job_arrays(plans: Sequence[Plan], at_once: int | None) -> list[tuple[BatchScript, list[Submission]]]:
    """Group the runs of a sweep into one job array, or into several if they ask Slurm for different things."""
    groups: dict[str, tuple[BatchScript, list[Submission]]] = {}
    for plan in plans:
        script = script_for(plan)
        shared = {name: value for name, value in script.options.items() if name not in ("job-name", "output")}
        key = repr((shared, script.shebang, plan.submission.number))
        groups.setdefault(key, (script, []))[1].append(plan.submission)
    return [(_array_script(first, submissions, at_once), submissions) for first, submissions in groups.values()]


def _array_script(first: BatchScript, submissions: list[Submission], at_once: int | None) -> BatchScript:
    """Return the script of an array whose task N sources the stored script of run N. `first` is the first run's."""
    submission, numbers = submissions[0], [int(member.run.path.name) for member in submissions]
    sweep = submission.run.path.parent
    script, log = (file.relative_to(submission.run.path) for file in (submission.script, submission.log))
    indices = f"0-{numbers[-1]}" if numbers == list(range(len(numbers))) else ",".join(map(str, numbers))
    options = {
        "job-name": str(first.options["job-name"]).rpartition("-")[0] or sweep.name,
        "array": indices + (f"%{at_once}" if at_once else ""),
        "output": f"{str(sweep).replace('%', '%%')}/%a/{log}",
    }
    line = f'. {shlex.quote(str(sweep))}/"$SLURM_ARRAY_TASK_ID"/{script}'
    return BatchScript(first.shebang, first.options | options, [line])


def sbatch_options(job: Job, submission: Submission) -> Options:
    """Return the `#SBATCH` options that ask for what `job` needs."""
    resources = job.resources
    extra = {name.lower().replace("_", "-"): value for name, value in job.slurm.options.items()}
    # Some sites take only --gres. Not --gpus-per-task: that hides a node's other GPUs from NCCL.
    wants_gpus = resources.gpus_per_node and "gpu" not in extra.get("gres", "")
    gpus = f"{resources.gpu_type or ''}:{resources.gpus_per_node}".lstrip(":") if wants_gpus else None
    if gpus and job.slurm.gpu_flag == "gres":
        extra["gres"], gpus = ",".join(filter(None, [f"gpu:{gpus}", extra.get("gres")])), None
    # The variables of `pass_env` are only named. Slurm takes their values from the environment of sbatch.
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
    switches = {name: BOOLEAN_WORDS[value.lower()] for name, value in extra.items() if value.lower() in BOOLEAN_WORDS}
    # A command that is not resumable would start over, on top of its own output.
    switches["requeue" if job.resumable else "no-requeue"] = True
    values = {name: str(value) for name, value in (options | extra).items() if value is not None}
    return {name: value for name, value in (values | switches).items() if value is not False}

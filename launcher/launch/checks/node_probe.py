"""`check --on-cluster`: the job that probes the nodes, and what its ranks' answers amount to."""

import json
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.launch.checks.finding import Finding
from launcher.launch.checks.preflight import script_of
from launcher.runs import files
from launcher.runs.directory import Attempt
from launcher.runs.files import Record
from launcher.spec.job import Job
from launcher.spec.options.training import GENERATED

MINUTES = 10
SLOW = 0.7  # of the median node's speed
SOCKETS = re.compile(rb"NCCL INFO Using network Socket")
REMEDIES = {
    "imports": "Install it in the image, or in the Python that the ranks use.",
    "data": "Check that this node has the file system, and container.mounts.",
    "gpus": "Check that this torch is built for CUDA, and `nvidia-smi` on the node.",
    "compute": "Tell the administrators, and leave the node out with slurm.options.exclude.",
    "all-reduce": "Name the right interface in env.NCCL_SOCKET_IFNAME and env.GLOO_SOCKET_IFNAME.",
}


def as_probe(job: Job) -> Job:
    """The same nodes, image and setup, for a few minutes."""
    return job.changed(
        name=f"{job.name}-check",
        copy_to=None,
        resources={"time": min(job.resources.time or MINUTES, MINUTES)},
        launch={"max_restarts": 0, "resumable": False, "hang_timeout": 240},
        env=job.env if "NCCL_DEBUG" in job.pass_env else job.env | {"NCCL_DEBUG": "INFO"},
    )


def probe_arguments(job: Job) -> list[str]:
    """For the ranks' Python, in place of the job's own program."""
    modules = [*job.own_modules, *(job.task_spec.extra or ())[:1], *["torchao"] * (job.compress.method == "qat")]
    data = [mount.target for mount in job.container.parsed_mounts if _has_files(mount.source)]
    request = {
        "modules": [] if job.command else ["launcher.trainer.training", *modules],
        "script": python_file_of(job),
        "data": data + ([] if job.command or job.data.root in (None, GENERATED) else [job.data.root]),
        "gpus": job.resources.gpus_per_node,
        "backend": job.backend,
    }
    return ["-m", "launcher.trainer.probe", json.dumps(request)]


def python_file_of(job: Job) -> str | None:
    """Where a command's imports can be read."""
    if (words := job.command or [])[1:2] == ["-m"] and words[2:]:
        module = words[2].replace(".", "/")
        return next((f for f in (f"{module}.py", f"{module}/__main__.py") if Path(job.workdir, f).is_file()), None)
    return script if (script := script_of(job)) and script.endswith(".py") else None


def _has_files(folder: str) -> bool:
    return Path(folder).is_dir() and any(path.is_file() for path in Path(folder).iterdir())


def read_answers(attempt: Attempt, hosts: Sequence[str]) -> list[Record]:
    """`hosts` has that of each rank."""
    answers = []
    for rank, host in enumerate(hosts):
        lines = attempt.log(rank).read_bytes().splitlines() if attempt.log(rank).exists() else []
        # NCCL's own output can leave a line unfinished.
        found = files.parse_records(line[line.find(b'{"probe"') :] for line in lines if b'{"probe"' in line)
        found += [{"probe": "sockets"}] * any(map(SOCKETS.search, lines))
        answers += [answer | {"host": host} for answer in found]
    return answers


def judge(answers: Sequence[Record], nodes: int) -> Iterator[Finding]:
    for test, remedy in REMEDIES.items():
        given = [answer for answer in answers if answer["probe"] == test]
        for error in dict.fromkeys(answer["error"] for answer in given if "error" in answer):
            where = _names([answer["host"] for answer in given if answer.get("error") == error])
            yield Finding(test, "error", f"on {where}: {error.rstrip('.')}. {remedy}")
        if given and not any("error" in answer for answer in given):
            yield from _results(test, given)
    if nodes > 1 and (hosts := [answer["host"] for answer in answers if answer["probe"] == "sockets"]):
        remedy = "If the cluster has InfiniBand, the image needs libibverbs, and NCCL_IB_DISABLE must be unset."
        yield Finding("nccl", "warning", f"NCCL fell back to TCP sockets on {_names(hosts)}. {remedy}")
    if answers and all(answer["probe"] in ("imports", "data") and "error" not in answer for answer in answers):
        yield Finding("gpus", "warning", "The ranks' Python has no torch, so GPUs and the network were not tested.")


def _results(test: str, answers: list[Record]) -> Iterator[Finding]:
    where = _names([answer["host"] for answer in answers])
    if test == "compute":
        # A node is as slow as its slowest rank.
        speeds = {answer["host"]: answer["gflops"] for answer in sorted(answers, key=lambda a: -a["gflops"])}
        usual = statistics.median_high(speeds.values())
        yield Finding(test, "ok", f"{usual:.0f} GFLOP/s a rank on the median node")
        for host, speed in speeds.items():
            if speed < SLOW * usual:
                remedy = f"Every step would wait for it. Set slurm.options.exclude={host}."
                yield Finding(test, "warning", f"{host} is slow: {speed:.0f} GFLOP/s. {remedy}")
    elif test == "all-reduce":
        speed, between = min(answer["gb_per_second"] for answer in answers), answers[0]["on"].replace("cuda", "gpu")
        yield Finding(test, "ok", f"{speed:.2f} GB/s of bus bandwidth between {len(answers)} {between.upper()} ranks")
    else:
        kinds = list(dict.fromkeys(answer.get("versions") or answer.get("model") or "readable" for answer in answers))
        yield Finding(test, "warning" if kinds[1:] else "ok", f"{'; but also '.join(kinds)} on {where}")


def _names(hosts: list[str]) -> str:
    names = list(dict.fromkeys(hosts))
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")

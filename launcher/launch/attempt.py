"""The commands that start the ranks of one attempt, as a pure function of the job and the allocation."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from launcher.launch.allocation import Allocation
from launcher.launch.command import Command
from launcher.launch.starters import starter_for
from launcher.runs.directory import Attempt
from launcher.runs.snapshot import Code
from launcher.spec.job import Job


def attempt_commands(
    job: Job, allocation: Allocation, attempt: Attempt, code: Code, port: int, inherited: Mapping[str, str]
) -> list[Command]:
    resources = job.resources
    cpus = resources.cpus_per_rank or max(1, allocation.cpus_per_node // resources.local_ranks)
    # Outside git, a working directory that holds a `launcher` folder would shadow the snapshot's.
    cwd = code.start if job.command else code.root
    defaults = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(cpus)}
    if allocation.job_id is None:
        # The host's own name may resolve to an address that a firewall or a VPN blocks.
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    env = {name: inherited.get(name, value) for name, value in defaults.items()}
    env |= {"MASTER_ADDR": allocation.first_host, "MASTER_PORT": str(port)} | job.env
    env |= {
        "PYTHONPATH": _python_path(code, cwd, job.env.get("PYTHONPATH", inherited.get("PYTHONPATH", ""))),
        "WORLD_SIZE": str(resources.ranks),
        "LOCAL_WORLD_SIZE": str(resources.local_ranks),
        "LAUNCHER_RUN_DIR": str(attempt.run.path),
        "LAUNCHER_ATTEMPT": str(attempt.number),
        "LAUNCHER_STOP_FILE": str(attempt.stop_file),
        "LAUNCHER_CPUS": str(cpus),
    }
    scripts = code.root / "launcher" / "launch"
    rank = Command(("/bin/sh", str(scripts / "rank.sh"), *_program(job, attempt)), cwd, env)
    return starter_for(allocation).commands(rank, resources, allocation, scripts)


def _program(job: Job, attempt: Attempt) -> list[str]:
    python = job.launch.python or sys.executable
    if not job.command:
        return [python, "-m", "launcher", "train", str(attempt.run.job_file), "--run-dir", str(attempt.run.path)]
    # Someone who activates an environment in `setup` means its python.
    if job.command[0] in ("python", "python3") and (job.launch.python or not (job.setup or "PATH" in job.env)):
        return [python, *job.command[1:]]
    return job.command


def _python_path(code: Code, cwd: Path, rest: str) -> str:
    # PYTHONPATH has no way to quote a colon. Python makes a relative entry absolute as it starts.
    folders = [os.path.relpath(path, cwd) if ":" in str(path) else str(path) for path in (code.root, code.start)]
    return ":".join(filter(None, dict.fromkeys([*folders, rest])))

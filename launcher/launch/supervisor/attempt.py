"""The commands that start the ranks of one attempt. `--dry-run` prints these very values."""

import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from launcher.launch.allocation import Allocation
from launcher.launch.command import Command
from launcher.launch.containers.mounts import mounts_for
from launcher.launch.containers.runtime import ContainerLaunch, ContainerRequest, runtime_named
from launcher.launch.schedulers import scheduler_named
from launcher.launch.starters import mpirun_commands, uses_mpirun
from launcher.runs.directory import Attempt
from launcher.runs.snapshot import Snapshot
from launcher.spec.job import Job

IN_AN_IMAGE = {
    "PYTHONNOUSERSITE": "1",  # or ~/.local would shadow the image's packages
    # Ranks in separate user namespaces cannot read each other's memory, and a large Allreduce that tries hangs.
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}


def attempt_commands(
    job: Job,
    allocation: Allocation,
    attempt: Attempt,
    code: Snapshot,
    port: int,
    inherited: Mapping[str, str],
    probe: list[str] | None = None,
) -> list[Command]:
    """`probe`: arguments for the ranks' Python, to run in place of the job's program."""
    # Outside git, a working directory that holds a `launcher` folder would shadow the snapshot's.
    cwd = code.start if job.command else code.root
    ours = _variables(job, allocation, attempt, port)
    env = {name: inherited.get(name, value) for name, value in _defaults(ours, allocation).items()} | ours | job.env
    program, container_launch = [code.copy_of(word) for word in _program(job, attempt, probe)], ContainerLaunch()
    if job.container.runtime:
        container_launch = _container_launch(job, attempt, code, cwd)
        assignments = [f"{name}={value}" for name, value in (IN_AN_IMAGE | env).items()]
        program = [
            "/bin/sh",
            str(code.scripts / "containers/inside.sh"),
            _path(job, code, cwd),
            *assignments,
            "--",
            *program,
        ]
        # The job's variables are for the image: a PATH among them would hide the runtime. Nor is our Python's for it.
        env = ours | {"PYTHONPATH": "", "PYTHONHOME": "", "LD_PRELOAD": ""} | container_launch.env
        env |= {"LAUNCHER_PASS_ENV": " ".join(job.pass_env)} if job.pass_env else {}
    else:
        env["PYTHONPATH"] = f"{_path(job, code, cwd)}:{env.get('PYTHONPATH', inherited.get('PYTHONPATH', ''))}".rstrip(
            ":"
        )
    rank = Command(("/bin/sh", str(code.scripts / "rank.sh"), *container_launch.prefix, *program), cwd, env)
    if uses_mpirun(job):
        return mpirun_commands(rank, job)
    return scheduler_named(job.launch.executor).rank_commands(rank, job, allocation, container_launch.srun_flags)


def _variables(job: Job, allocation: Allocation, attempt: Attempt, port: int) -> dict[str, str]:
    resources, stage = job.resources, job.data.stage_folder(os.environ)
    return ({"LAUNCHER_STAGE": stage} if stage and job.container.runtime else {}) | {
        "MASTER_ADDR": allocation.hosts[0],
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(resources.ranks),
        "LOCAL_WORLD_SIZE": str(resources.local_ranks),
        "LAUNCHER_RUN_DIR": str(attempt.run.path),
        "LAUNCHER_ATTEMPT": str(attempt.number),
        "LAUNCHER_STOP_FILE": str(attempt.stop_file),
        "LAUNCHER_PROGRESS_FILE": str(attempt.progress_file),
        "LAUNCHER_HANG_SECONDS": f"{job.launch.hang_timeout:g}" if job.launch.hang_timeout else "",
        "LAUNCHER_RESUMABLE": "1" if job.resumable else "",
        "LAUNCHER_CPUS": str(resources.cpus_per_rank or max(1, allocation.cpus_per_node // resources.local_ranks)),
    }


def _defaults(ours: Mapping[str, str], allocation: Allocation) -> dict[str, str]:
    defaults = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": ours["LAUNCHER_CPUS"]}
    if allocation.job_id is None:
        # The host's own name may resolve to an address that a firewall or a VPN blocks.
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return defaults


def _container_launch(job: Job, attempt: Attempt, code: Snapshot, cwd: Path) -> ContainerLaunch:
    runtime = runtime_named(str(job.container.runtime))
    image = runtime.stored(str(job.container.image), Path(job.runs_dir))
    gpus = job.resources.gpus_per_node > 0
    return runtime.container_launch(
        ContainerRequest(image, mounts_for(job, attempt.run), cwd, gpus, job.container.args, code.scripts)
    )


def _program(job: Job, attempt: Attempt, probe: list[str] | None) -> list[str]:
    python = job.launch.python or ("python" if job.container.runtime else sys.executable)
    if not job.command:
        train = ["-m", "launcher", "train", str(attempt.run.job_file), "--run-dir", str(attempt.run.path)]
        return [python, *(probe or train)]
    program, *arguments = job.command
    if probe and not Path(program).name.startswith("python"):
        program = "python3"
    # Someone who names an image, or activates an environment in `setup`, means its python.
    has_own = job.container.runtime or job.setup_lines or "PATH" in job.env
    if program in ("python", "python3") and (job.launch.python or not has_own):
        program = python
    return [program, *(probe or arguments)]


def _path(job: Job, code: Snapshot, cwd: Path) -> str:
    paths = [code.root, code.start]
    if job.command and job.resumable:
        paths.insert(1, code.scripts / "shielded")
    # PYTHONPATH has no way to quote a colon. Python makes a relative entry absolute as it starts.
    folders = [os.path.relpath(path, cwd) if ":" in str(path) else str(path) for path in paths]
    return ":".join(dict.fromkeys(folders))


# Below the range from which Linux hands out ports, so that none is taken between our look and rank 0's bind.
PORTS = range(20000, 32000)


def free_port() -> int:
    """Supervisors that share a host have different pids, so they start looking in different places."""
    for step in range(len(PORTS)):
        port = PORTS[(os.getpid() + step * 1009) % len(PORTS)]
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        return port
    raise OSError(f"No port from {PORTS.start} to {PORTS.stop} is free on this host.")

"""The running commands of one attempt."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.launch.command import Command
from launcher.launch.supervisor import reaper

# An enclosing step's binding names CPUs that are not ours.
NOT_INHERITED = ("SLURM_CPU_BIND", "SLURM_MEM_BIND", "TORCHELASTIC_")


@contextmanager
def started(commands: list[Command], output: Path, tag: str) -> Iterator[list[subprocess.Popen[bytes]]]:
    """When the block is left, or this process is killed, nothing that the commands started is left running."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
    guard = subprocess.Popen(
        [sys.executable, "-m", reaper.__name__, tag],
        stdin=subprocess.PIPE,
        cwd=Path(reaper.__file__).parents[3],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),  # Slurm sends it to all of a job
        bufsize=0,
    )
    assert guard.stdin is not None
    processes = []
    try:
        with output.open("ab") as log:
            for command in commands:
                # In a session of its own, so that Ctrl-C reaches the supervisor alone.
                process = subprocess.Popen(
                    command.argv,
                    executable=shutil.which(command.argv[0]),  # on our PATH, not the one meant for the ranks
                    cwd=command.cwd,
                    env=inherited | command.env | {reaper.TAG: tag},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                processes.append(process)
                guard.stdin.write(b"%d\n" % process.pid)
        yield processes
    finally:
        guard.stdin.close()
        guard.wait()
        for process in processes:
            process.poll()

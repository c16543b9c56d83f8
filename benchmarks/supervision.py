"""What the supervisor costs on the Slurm testbed: seconds over a bare srun, and calls as the ranks grow."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from parts import photos

PROJECT = Path(__file__).parents[1]
REPEATS, STEPS = 7, (40, 120)
LAUNCHER = [sys.executable, "-m", "launcher"]
SCHEDULER = re.compile(r'execve\("[^"]*/(srun|squeue|scontrol|sacct|sinfo|sbatch)"')


def on_head(bed: Path, *argv: object) -> None:
    subprocess.run([bed / "on", "head", *map(str, argv)], cwd=bed, check=True, capture_output=True)


def start_up(bed: Path) -> None:
    """Timed inside the job, from its script's first line to its last."""
    (job := bed / "true.yaml").write_text("command: ['true']\nresources: {nodes: 2}\n")
    ways = {"a bare srun": ["srun", "true"], "launcher run": [*LAUNCHER, "run", job]}
    timed = 'began=$(date +%s.%N); "$@" && echo "$began $(date +%s.%N)" >times'
    (script := bed / "timed.sh").write_text(f"#!/bin/sh\n{timed}\n")
    for name, argv in ways.items():
        seconds = []
        for _ in range(REPEATS):
            on_head(bed, "sbatch", "--wait", "--nodes=2", script, *argv)
            began, ended = map(float, (bed / "times").read_text().split())
            seconds.append(ended - began)
        print(f"{name:13} of `true` on two nodes: {statistics.median(seconds):.2f} s", flush=True)


def calls(bed: Path, pack: Path, ranks: int) -> None:
    """Every system call that names a file, by the supervisor, the ranks and their workers, between two steps."""
    traces, run = bed / f"traces-{ranks}", bed / f"run-{ranks}"
    traces.mkdir()
    strace = f"strace --seccomp-bpf -f -qq -ttt -e trace=%file,getdents64 -o {traces}/${{RANK-supervisor}}.$$"
    (python := bed / "traced-python").write_text(f'#!/bin/sh\nexec {strace} {sys.executable} "$@"\n')
    python.chmod(0o755)
    job = {
        "resources": {"nodes": 2, "ranks_per_node": ranks // 2},
        "launch": {"python": str(python)},
        "data": {"root": str(pack), "image_size": 16, "workers": 1},
        "model": {"name": "shufflenet_v2_x0_5"},
        "train": {"batch_size": 16, "max_steps": STEPS[1] + 1, "log_every": STEPS[0], "precision": "fp32"},
        "optimizer": {"lr": 0.001},
    }
    (file := bed / "job.yaml").write_text(json.dumps(job))
    on_head(bed, "salloc", "--nodes=2", f"--ntasks={ranks}", python, *LAUNCHER[1:], "run", file, "--run-dir", run)
    times = {line["step"]: line["time"] for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines())}
    began, ended = (times[step] for step in STEPS)
    counts, asked = Counter[str](), 0
    for trace in traces.iterdir():
        lines = [line for line in trace.read_text().splitlines() if "resumed>" not in line]
        # Not those on a descriptor, nor those that the node's own kernel answers.
        named = [line for line in lines if re.search(r'"(?!/proc/|/sys/|/dev/)/|getdents', line)]
        steady = [line for line in named if began < float(line.split()[1]) < ended]
        counts[{"0": "rank 0", "supervisor": "`run`"}.get(trace.stem, "all other ranks")] += len(steady)
        asked += sum(bool(SCHEDULER.search(line)) for line in steady)
    rates = ", ".join(
        f"{who} {count} ({count / (ended - began):.0f} a second)" for who, count in sorted(counts.items())
    )
    print(f"{ranks} ranks, metadata calls in {STEPS[1] - STEPS[0]} steps: {rates}; {asked} to the scheduler")


if os.geteuid():
    sys.exit("This benchmark starts the Slurm testbed, which needs root.")
with tempfile.TemporaryDirectory() as scratch:
    subprocess.run([PROJECT / "tools/testbed.sh", "up", scratch], check=True)
    try:
        start_up(Path(scratch))
        pack = photos.packed(photos.linked(Path(scratch, "photos"), 50), "--short-side=32")
        for count in (2, 8):
            calls(Path(scratch), pack, count)
    finally:
        subprocess.run([PROJECT / "tools/testbed.sh", "down", scratch])

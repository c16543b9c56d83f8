"""The seconds and peak memory of `ls` over many runs, of looking into a large sweep, and of `why` over 1 GB of logs."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS, SWEEP_RUNS, RANKS, LOG_BYTES, REPEATS = 1000, 10_000, 64, 2**30, 5
LAUNCHER = [sys.executable, "-m", "launcher"]
# The last rank raises, and takes its time to exit. The others lose it at once.
SCRIPT = f"""
import glob, os, sys, time
line = "step 1000  loss 2.3026  lr 0.1  samples_per_second 7000.0\\n"
sys.stdout.write(line * ({LOG_BYTES // RANKS} // len(line)))
open("wrote-" + os.environ["RANK"], "w")
while len(glob.glob("wrote-*")) < {RANKS}:
    time.sleep(0.2)
if os.environ["RANK"] == "{RANKS - 1}":
    import atexit; atexit.register(time.sleep, 60)
    raise RuntimeError("CUDA error: out of memory")
time.sleep(1)
raise RuntimeError("Connection reset by peer")
"""


def measure(title: str, *arguments: str) -> None:
    seconds, megabytes = [], []
    for _ in range(REPEATS):
        began = time.perf_counter()
        process = subprocess.Popen([*LAUNCHER, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, failed, usage = os.wait4(process.pid, 0)
        seconds.append(time.perf_counter() - began)
        megabytes.append(usage.ru_maxrss / 1024)
        if failed:
            sys.exit(f"{title} failed")
    print(f"{title:44} {statistics.median(seconds):5.2f} s  {max(megabytes):4.0f} MB")


def many_runs() -> None:
    """Copies of a real run, with the 400 checkpoint events of a long one."""
    demo = [str(Path(__file__).parents[1] / "jobs/demo.yaml"), "train.max_steps=2", "workdir=.", "--local", "--wait"]
    subprocess.run([*LAUNCHER, "submit", *demo, "--run-dir", "one"], check=True, capture_output=True)
    events = Path("one/events.jsonl").read_text().splitlines(keepends=True)
    Path("one/events.jsonl").write_text("".join(line * (400 if '"checkpoint"' in line else 1) for line in events))
    for number in range(RUNS):
        shutil.copytree("one", f"runs/demo-{number}", ignore=shutil.ignore_patterns("code", "checkpoints"))
    measure(f"ls over {RUNS:,} runs", "ls")


def large_sweep() -> None:
    """A real sweep of two runs, whose second run is copied."""
    Path("swept.yaml").write_text("{command: ['true'], params: {x: 0}}")
    sweep = ["swept.yaml", "--sweep", "params.x=[0,1]", "--local", "--wait", "--run-dir", "runs/large-sweep"]
    subprocess.run([*LAUNCHER, "submit", *sweep], check=True, capture_output=True)
    for number in range(2, SWEEP_RUNS):
        shutil.copytree("runs/large-sweep/1", f"runs/large-sweep/{number}", ignore=shutil.ignore_patterns("code"))
    file = Path("runs/large-sweep/sweep.json")
    settings = [{"params.x": str(number)} for number in range(SWEEP_RUNS)]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"settings": settings}))
    measure(f"ls over a sweep of {SWEEP_RUNS:,} runs", "ls")
    measure("status of that sweep, by its name", "status", "swept")
    measure("status of one of its runs, by its name", "status", "swept-1")
    measure("report on that sweep", "report", "swept")
    shutil.rmtree("runs")


def large_logs() -> None:
    Path("script.py").write_text(SCRIPT)
    Path("job.yaml").write_text(f"command: python script.py\nresources: {{ranks_per_node: {RANKS}}}")
    subprocess.run([*LAUNCHER, "submit", "job.yaml", "--local", "--wait", "--run-dir", "large"], capture_output=True)
    subprocess.run([*LAUNCHER, "why", "large"], check=True)
    measure(f"why over 1 GB in {RANKS} logs", "why", "large")
    measure("logs --rank all", "logs", "large", "--rank", "all")
    events = Path("large/events.jsonl").read_text().splitlines(keepends=True)
    Path("large/events.jsonl").write_text("".join(events[:-3]))
    measure("why, with no diagnosis from the supervisor", "why", "large")


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    large_sweep()
    many_runs()
    large_logs()

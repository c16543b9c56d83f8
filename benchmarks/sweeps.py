"""What submitting a large sweep to the Slurm testbed costs, in seconds, disk space and files.

Usage: sweeps.py [RUNS...]. The default is 1,000 and 10,000 runs.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROJECT = Path(__file__).parents[1]
JOBS = {
    "command": ("params.x", "{command: [python, train.py, '${params.x}'], params: {x: 0}}"),
    "trainer": ("train.seed", f"{{extends: '{PROJECT}/jobs/imagenet.yaml', data: {{root: generated}}}}"),
}
OPTIONS = ["slurm.options.hold=true", "resources.gpus_per_node=4"]


def timed(testbed: Path, *arguments: str) -> float:
    """Run a launcher command on the head node, and return its seconds."""
    began = time.perf_counter()
    subprocess.run(
        [testbed / "on", "head", sys.executable, "-m", "launcher", *arguments], check=True, capture_output=True
    )
    return time.perf_counter() - began


def measure(testbed: Path, kind: str, runs: int) -> None:
    key, job = JOBS[kind]
    Path("job.yaml").write_text(job)
    seconds = timed(
        testbed, "submit", "job.yaml", *OPTIONS, "--sweep", f"{key}={list(range(runs))}", "--run-dir", "sweep"
    )
    megabytes, files = (
        int(subprocess.check_output(["du", "-s", flag, "sweep"]).split()[0]) for flag in ("-m", "--inodes")
    )
    later = "  ".join(f"{command} {timed(testbed, command, 'sweep'):5.1f} s" for command in ("status", "cancel"))
    print(f"{kind} x {runs:6,}  submit {seconds:5.1f} s  {megabytes:4} MB  {files:7,} files  {later}", flush=True)
    shutil.rmtree("sweep")


if os.geteuid():
    sys.exit("This benchmark starts the Slurm testbed, which needs root.")
with tempfile.TemporaryDirectory() as cluster, tempfile.TemporaryDirectory() as checkout:
    os.chdir(checkout)
    Path("train.py").write_text("print('trained')")
    subprocess.run(["git", "init", "--quiet"], check=True)
    subprocess.run(
        [PROJECT / "tools/testbed.sh", "up", cluster], env=os.environ | {"SETTINGS": "MaxJobCount=50000"}, check=True
    )
    try:
        for count in map(int, sys.argv[1:] or (1000, 10_000)):
            for name in JOBS:
                measure(Path(cluster), name, count)
    finally:
        subprocess.run([PROJECT / "tools/testbed.sh", "down", cluster])

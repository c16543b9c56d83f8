"""How long a dry run takes, beside `import torch`."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

REPEATS = 9
DRY_RUN = ["-m", "launcher", "submit", str(Path(__file__).parents[1] / "jobs/imagenet.yaml"), "--dry-run"]
COMMANDS = {
    "import torch": ["-c", "import torch"],
    "dry run for Slurm": [*DRY_RUN, "launch.executor=slurm"],
    "dry run for this machine": [*DRY_RUN, "--local"],
}


def seconds(arguments: list[str]) -> float:
    began = time.perf_counter()
    env = os.environ | {"IMAGENET_DIR": "imagenet"}
    subprocess.run([sys.executable, *arguments], env=env, capture_output=True, check=True)
    return time.perf_counter() - began


rounds = [{name: seconds(arguments) for name, arguments in COMMANDS.items()} for _ in range(REPEATS)]
medians = {name: statistics.median(times[name] for times in rounds) for name in COMMANDS}
for name, median in medians.items():
    print(f"{name:26} {median:6.3f} s  {median / medians['import torch']:5.2f} of import torch")

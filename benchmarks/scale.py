"""Time and peak memory with very large logs and metrics.

Usage: scale.py [FACTOR...]. Factor 1 is a log of 400 MB and a million lines of metrics. The default is 1 and 10.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

LOG_MEGABYTES, METRIC_LINES = 400, 1_000_000
# The rank prints pieces of 100 bytes that end in the character with the given code, notes the time, and fails.
PRINTER = """
import os, sys, time
for _ in range(int(sys.argv[1])):
    sys.stdout.buffer.write((b"#" * 99 + bytes([int(sys.argv[2])])) * 10_000)
sys.stdout.flush()
with open("exited", "w") as file:
    file.write(str(time.time()))
os._exit(1)
"""


def measure(title: str, *arguments: str, status: int = 0) -> None:
    """Run a launcher command with its output discarded, and print its time and the peak of its resident memory."""
    argv, began = [sys.executable, "-m", "launcher", *arguments], time.perf_counter()
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, outcome, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(outcome) != status:
        sys.exit(f"{title} exited with status {os.waitstatus_to_exitcode(outcome)}")
    print(f"  {title:34} {time.perf_counter() - began:6.2f} s  {usage.ru_maxrss / 1024:4.0f} MB", flush=True)


def large_log(megabytes: int, ending: str) -> None:
    print(f"{megabytes:,} MB of {'lines' if ending == chr(10) else 'progress bars with no newline'}")
    Path("printer.py").write_text(PRINTER)
    Path("job.yaml").write_text(f"command: python printer.py {megabytes} {ord(ending)}")
    measure("submit --wait, with the printing", "submit", "job.yaml", "--local", "--wait", "--run-dir", "run", status=1)
    ended = json.loads(Path("run/events.jsonl").read_text().splitlines()[-1])
    print(f"  {'from the exit to the end of the run':34} {ended['time'] - float(Path('exited').read_text()):5.2f} s")
    for command in ("logs", "logs -f", "logs --rank all", "logs --tail 5", "why"):
        measure(command, *command.split(), "run")


def large_metrics(lines: int) -> None:
    Path("job.yaml").write_text("command: ['true']")
    submit = [sys.executable, "-m", "launcher", "submit", "job.yaml", "--local", "--wait", "--run-dir", "run"]
    subprocess.run(submit, check=True, capture_output=True)
    with Path("run/metrics.jsonl").open("w") as file:
        file.writelines(
            f'{{"split": "train", "step": {step}, "loss": {1 / (step + 1):.6f}}}\n' for step in range(lines)
        )
    print(f"{lines:,} lines of metrics")
    measure("report", "report", "run")
    print(f"  {'its page':34} {Path('report.html').stat().st_size / 1000:6.0f} KB")


@contextlib.contextmanager
def scratch_folder() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        yield
        os.chdir("/")


for factor in map(float, sys.argv[1:] or (1, 10)):
    for ending in "\r\n":
        with scratch_folder():
            large_log(round(LOG_MEGABYTES * factor), ending)
    with scratch_folder():
        large_metrics(round(METRIC_LINES * factor))

"""Logs, metrics and sweeps that are too large to hold in memory or to show whole."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from driving import ENV, TESTS, launcher, script_job

# This prefix runs a command with its output discarded, and prints the command's peak memory in MB.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""
BAR = "print('start'); print('\\r10%\\r20%', end='')\nwhile not os.path.exists('go'): time.sleep(0.05)\n"


def peak_megabytes(*arguments):
    return float(launcher(*arguments, before=[sys.executable, "-c", PEAK]).stdout)


def test_a_flood_of_output_is_followed_and_printed_in_little_memory():
    source = "for end in '\\n\\r':\n    for _ in range(80): sys.stdout.write(('#' * 99 + end) * 10_000)\n"
    job = script_job(source + "print('100%'); print('done')")
    assert peak_megabytes("submit", job, "--local", "--wait", "--run-dir", "run") < 100
    assert peak_megabytes("logs", "run", "-f", "--rank", "all") < 100
    assert launcher("logs", "run", "--tail", "3").stdout == "#" * 99 + "\n[...] 100%\ndone\n"
    shutil.rmtree("run")


@pytest.mark.parametrize("on_terminal", [False, True])
def test_waiting_shows_the_latest_state_of_a_progress_bar(on_terminal):
    job = script_job(BAR + "print('\\r90%\\r100%'); print('no newline', end='')")
    reading, writing = pty.openpty() if on_terminal else os.pipe()
    argv, shown = [sys.executable, "-m", "launcher", "submit", job, "--local", "--wait"], b""
    with subprocess.Popen(argv, env=os.environ | ENV | {"TERM": "xterm"}, stdout=writing, stderr=writing):
        os.close(writing)
        with suppress(OSError):  # A terminal ends with an error.
            while more := os.read(reading, 4096):
                if b"20%" in (shown := shown + more):
                    Path("go").touch()
    os.close(reading)
    assert re.search(rb"start.*20%.*100%.*no newline", shown, re.DOTALL) and b"10%" not in shown and b"90%" not in shown


def test_a_report_on_many_runs_with_many_metrics_is_small_and_says_what_it_leaves_out():
    shutil.copytree(TESTS / "stored/sweep-format-1", "sweep")
    names = {f"metric {number}": number for number in range(300)}
    lines = (json.dumps({"split": "train", "step": step} | names) + "\n" for step in range(20))
    Path("sweep/1/metrics.jsonl").write_text("".join(lines) + '{"split": "val", "step": 20, "psnr": 31.5}\n')
    for number in range(2, 110):
        shutil.copytree("sweep/1", f"sweep/{number}")
    about = json.loads(Path("sweep/sweep.json").read_text())
    Path("sweep/sweep.json").write_text(json.dumps(about | {"settings": [{}] * 110}))
    assert peak_megabytes("report", "sweep") < 150
    page = Path("report.html").read_text()
    assert len(page) < 5e6 and "sweep/109" in page and "val psnr" in page
    assert "first 100 of 110 runs" in page and "Only 20 of the metrics" in page


def test_a_run_of_a_sweep_is_found_without_reading_the_others():
    shutil.copytree(TESTS / "stored/sweep-format-1", "runs/sweep")
    Path("runs/sweep/1/submissions/1/owner.json").write_text('{"job_id": "70_1"}')
    for file in ("run.json", "submissions/1/owner.json"):
        Path("runs/sweep/0", file).write_text("")
    for reference in ("swept-1", "70_1"):
        found = launcher("status", reference, "--json")
        assert json.loads(found.stdout)["path"].endswith("sweep/1") and not found.stderr
    assert json.loads(launcher("status", "70", "--json").stdout)["name"] == "swept"

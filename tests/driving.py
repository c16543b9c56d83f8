"""Functions that drive the launcher as a user does, through its command line, and read what a run stores."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

TESTS = Path(__file__).parent
PROJECT = TESTS.parent
ENV = {"PYTHONPATH": f"{PROJECT}:{TESTS}:{TESTS}/fork_server", "OMP_NUM_THREADS": "1"}

# A job with ten steps an epoch, whose model has neither batch norm nor dropout.
TINY = {
    "data": {"root": "generated", "image_size": 16, "max_val_samples": 50},
    "model": {"name": "tiny_models:plain"},
    "train": {"epochs": 2, "batch_size": 200, "precision": "fp32"},
    "optimizer": {"lr": 0.05},
}
# Overrides that make TINY outlast any test, in steps of a few milliseconds.
ENDLESS = ["train.epochs=10000", "train.batch_size=8"]


def launcher(*arguments, status=0, env=None, cwd=None, before=(), python=sys.executable):
    """Run `python -m launcher` behind the command prefix `before`, and check its exit status unless that is None."""
    argv = [*map(str, before), str(python), "-m", "launcher", *map(str, arguments)]
    done = subprocess.run(argv, env=os.environ | ENV | (env or {}), cwd=cwd, capture_output=True, text=True)
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def write_job(path, job=TINY, **more):
    """Write a job file in which `more` replaces whole sections of `job`, and return its path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(job | more))
    return path


def script_job(source, path="job.yaml", **more):
    """Write a job whose command is a Python script with this source, and return the job file's path."""
    write_job(path, {"command": ["python", "script.py"]}, **more)
    Path(path).with_name("script.py").write_text(f"import json, os, subprocess, sys, time\n{source}\n")
    return Path(path)


def submit(job, *arguments, wait=True, **options):
    """Submit the job to this machine, even if it has Slurm, and return the run directory."""
    flags = ["--wait"] * wait
    return Path(launcher("submit", job, "launch.executor=local", *arguments, *flags, **options).stdout.strip())


def status(run, **options):
    return json.loads(launcher("status", run, "--json", **options).stdout)


def why(run, *arguments, **options):
    """Return what `why --json` prints, after checking that the plain output fits on one screen."""
    assert len(launcher("why", run, *arguments, **options).stdout.splitlines()) <= 24
    return json.loads(launcher("why", run, *arguments, "--json", **options).stdout)


def records(path):
    """Return the objects of a JSON Lines file, or none if the file does not exist."""
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


def metrics(run, split):
    return [line for line in records(run / "metrics.jsonl") if line["split"] == split]


def notices(run):
    return "\n".join(event["message"] for event in records(run / "events.jsonl") if event["event"] == "notice")


def weights(run, which="latest"):
    from safetensors.torch import load_file

    return load_file(run / "checkpoints" / which / "model.safetensors")


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max((first[name].double() - second[name].double()).abs().max().item() for name in first)


def eventually(condition, seconds=120):
    """Call `condition` until it returns something true, and return that value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return result


def processes_of(run):
    """Return every live process that has the run directory in its arguments or its environment."""
    processes = []
    for process in psutil.process_iter(["cmdline", "environ", "ppid", "status"]):
        words = [*(process.info["cmdline"] or ()), *(process.info["environ"] or {}).values()]
        if str(run) in words and process.info["status"] != psutil.STATUS_ZOMBIE:
            processes.append(process)
    return processes


def unavailable(reason):
    """Skip the test for lack of a tool, or fail it if REQUIRE_TOOLS is set, as it is in CI."""
    (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(reason)


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        unavailable(f"needs {', '.join(missing)}: .ci/run lists the packages")


def require_horovod():
    require("mpirun")
    if importlib.util.find_spec("horovod") is None:
        unavailable("needs Horovod: `make horovod` builds and installs it")


def commit_all(folder):
    """Make the folder a git repository, and commit its files."""
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "code"]):
        subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *words], cwd=folder, check=True
        )

"""Using the launcher as a user does: through its command line."""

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

# Ten steps an epoch, of a model with neither batch norm nor dropout.
TINY = {
    "data": {"root": "generated", "image_size": 16, "max_val_samples": 50},
    "model": {"name": "tiny_models:plain"},
    "train": {"epochs": 2, "batch_size": 200, "precision": "fp32"},
    "optimizer": {"lr": 0.05},
}
# The same, in steps of a few milliseconds that outlast any test.
ENDLESS = ["train.epochs=10000", "train.batch_size=8"]


def launcher(*arguments, status=0, env=None, cwd=None, before=(), python=sys.executable):
    argv = [*map(str, before), str(python), "-m", "launcher", *map(str, arguments)]
    done = subprocess.run(argv, env=os.environ | ENV | (env or {}), cwd=cwd, capture_output=True, text=True)
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def write_job(path, job=TINY, **more):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(job | more))
    return path


def script_job(source, path="job.yaml", **more):
    """A job whose command is a Python script with this source."""
    write_job(path, {"command": ["python", "script.py"]}, **more)
    Path(path).with_name("script.py").write_text(f"import json, os, subprocess, sys, time\n{source}\n")
    return Path(path)


def submit(job, *arguments, wait=True, **options):
    """Here, even on a machine that has Slurm. Returns the run directory."""
    flags = ["--wait"] * wait
    return Path(launcher("submit", job, "launch.executor=local", *arguments, *flags, **options).stdout.strip())


def status(run, **options):
    return json.loads(launcher("status", run, "--json", **options).stdout)


def why(run, *arguments, **options):
    """Also holds what people see to one screen."""
    assert len(launcher("why", run, *arguments, **options).stdout.splitlines()) <= 24
    return json.loads(launcher("why", run, *arguments, "--json", **options).stdout)


def records(path):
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
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return result


def processes_of(run):
    """Every live process that has the run in its arguments or its environment."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ", "ppid", "status"]):
        words = [*(process.info["cmdline"] or ()), *(process.info["environ"] or {}).values()]
        if str(run) in words and process.info["status"] != psutil.STATUS_ZOMBIE:
            found.append(process)
    return found


def unavailable(reason):
    (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(reason)


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        unavailable(f"needs {', '.join(missing)}: .ci/run lists the packages")


def require_horovod():
    require("mpirun")
    if importlib.util.find_spec("horovod") is None:
        unavailable("needs Horovod: `make horovod` builds and installs it")


def commit_all(folder):
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "code"]):
        subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *words], cwd=folder, check=True
        )

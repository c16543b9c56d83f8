"""Small shell jobs for the tests of what a cluster does to a run, and ways to watch them."""

import os
import shutil
from pathlib import Path

from driving import eventually, records, write_job

UNTIL_STOPPED = 'touch "$LAUNCHER_RUN_DIR/ready"; until [ -e "$LAUNCHER_STOP_FILE" ]; do sleep 0.1; done'


def shell_job(script, path="job.yaml", **more):
    return write_job(path, {"command": ["sh", "-c", script]}, **more)


def resumable_job(first_attempt, **more):
    """Write a resumable job that runs these shell commands in its first attempt, and completes in its second."""
    return shell_job(f"[ $LAUNCHER_ATTEMPT = 1 ] || exit 0; {first_attempt}", launch={"resumable": True}, **more)


def events(run, name):
    return [event for event in records(Path(run, "events.jsonl")) if event["event"] == name]


def final_status(cluster, run, seconds=120):
    """Wait until the run is neither pending nor running, and return its status."""
    return eventually(lambda: (now := cluster.status(run))["state"] not in ("pending", "running") and now, seconds)


def wrapped(program, script):
    """Return the environment in which `program` is a site's wrapper: a shell script, where $REAL is the program."""
    (wrapper := Path("wrappers", program).absolute()).parent.mkdir(exist_ok=True)
    wrapper.write_text(f"#!/bin/sh\nREAL={shutil.which(program)}\n{script}\n")
    wrapper.chmod(0o755)
    return {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}

"""The local executor: the supervisor as a detached process of this machine."""

import os
import subprocess
import threading

from launcher.launch.environment import inherited_from_a_job
from launcher.launch.plan import Plan
from launcher.runs.directory import Submission
from launcher.runs.owner import Owner


def render(plan: Plan) -> str:
    return "\n".join([plan.shebang, *plan.lines, ""])


def start(plan: Plan, submission: Submission) -> Owner:
    hidden = inherited_from_a_job(os.environ)
    with submission.log.open("ab") as log:
        process = subprocess.Popen(
            ["bash", *(["-l"] if plan.login else []), submission.script],
            env={name: value for name, value in os.environ.items() if name not in hidden},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    owner = Owner.process(process.pid)
    threading.Thread(target=process.wait, daemon=True).start()  # a long-lived caller collects no zombies
    return owner

"""Killing a run at chosen steps, without a race against the clock."""

from pathlib import Path

from driving import ENV, status, submit

KILLER = """
import os, signal
if os.environ.get("RANK") == "1":
    from launcher.runtime.learner import Learner
    learn, steps = Learner.learn, {steps}

    def learn_or_die(self, step, batches):
        attempt = int(os.environ["LAUNCHER_ATTEMPT"])
        if steps[attempt - 1 : attempt] == [step]:
            os.kill(os.getpid(), signal.SIGKILL)
        return learn(self, step, batches)

    Learner.learn = learn_or_die
"""


def starting_with(source):
    """The environment in which every Python process first runs `source`."""
    Path("killer").mkdir(exist_ok=True)
    Path("killer/sitecustomize.py").write_text(source)
    return {"PYTHONPATH": f"{ENV['PYTHONPATH']}:{Path('killer').absolute()}"}


def killed_at(steps, job, *arguments):
    """In each attempt, a rank is killed in the next of `steps`."""
    run = submit(job, *arguments, env=starting_with(KILLER.format(steps=list(steps))))
    assert status(run)["attempts"] == len(steps) + 1
    return run

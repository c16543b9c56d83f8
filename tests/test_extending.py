"""The examples in CONTRIBUTING.md work as they are printed, in a copy of the package."""

import re
import shutil
from pathlib import Path

import pytest
from driving import ENV, PROJECT, launcher, metrics, status, submit, write_job


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """The environment in which `python -m launcher` runs a copy that has every example added."""
    copy = tmp_path_factory.mktemp("extended")
    shutil.copytree(PROJECT / "launcher", copy / "launcher", ignore=shutil.ignore_patterns("shipped"))
    for heading, code in re.findall(r"```python\n# (.*)\n((?s:.*?))```", (PROJECT / "CONTRIBUTING.md").read_text()):
        if table := re.fullmatch(r"In (\S+), add to (\w+):", heading):
            file = copy / table[1]
            head, entries = file.read_text().split(f"\n{table[2]} = {{\n")
            file.write_text(f"{head}\n{table[2]} = {{\n" + entries.replace("}\n", f"{code}}}\n", 1))
        else:
            (copy / heading).write_text(code)
    return {"PYTHONPATH": f"{copy}:{ENV['PYTHONPATH']}"}


def test_the_new_scheduler_runs_a_job(extended):
    job = write_job("job.yaml", {"command": ["sh", "-c", "echo $BACKGROUND_JOB"]})
    run = Path(launcher("submit", job, "launch.executor=background", "--wait", env=extended).stdout.strip())
    ended = status(run, env=extended)
    assert ended["state"] == "completed"
    assert (run / "logs/attempt-1.rank-0.log").read_text().strip() == ended["job_id"]


def test_the_new_task_trains_and_the_new_sink_gets_its_losses(extended):
    job = write_job("job.yaml")
    plain, focal = (submit(job, "task=focal", f"focal.gamma={n}", "train.max_steps=1", env=extended) for n in (0, 2))
    [plain_record], [focal_record] = metrics(plain, "train"), metrics(focal, "train")
    assert 0 < focal_record["loss"] < plain_record["loss"]
    assert f"train,1,{focal_record['loss']}" in (focal / "losses.csv").read_text().splitlines()


def test_the_new_container_runtime_wraps_the_ranks(extended):
    job = write_job("job.yaml", {"command": ["true"], "container": {"runtime": "ch-run", "image": "train.sqfs"}})
    printed = launcher("submit", job, "--dry-run", env=extended).stdout
    assert re.search(r"rank\.sh ch-run --bind=.* \S+/train\.sqfs -- ", printed)

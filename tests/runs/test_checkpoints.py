from pathlib import Path

import pytest

from launcher.runs import checkpoints
from launcher.runs.directory import Attempt, RunDirectory


def save(attempt, step, best=False):
    with checkpoints.new_checkpoint(attempt, step, best, keep=2) as folder:
        (folder / "step").write_text(str(step))


def steps(run):
    return [int((folder / "step").read_text()) for folder in checkpoints.oldest_first(run)]


def test_the_newest_and_the_best_are_kept():
    run = RunDirectory(Path.cwd())
    for step in range(1, 6):
        save(Attempt(run, 1), step, best=step == 2)
    assert steps(run) == [2, 4, 5]
    assert [(run.checkpoints / link / "step").read_text() for link in ("best", "latest")] == ["2", "5"]


def test_a_save_that_fails_leaves_everything_as_it_was():
    run = RunDirectory(Path.cwd())
    save(Attempt(run, 1), 1, best=True)
    before = sorted(run.checkpoints.iterdir())
    with pytest.raises(OSError, match="full"), checkpoints.new_checkpoint(Attempt(run, 1), 2, True, keep=1):
        raise OSError("the disk is full")
    assert sorted(run.checkpoints.iterdir()) == before
    assert (run.checkpoints / "latest/step").read_text() == "1"

import json
from pathlib import Path

import pytest

from launcher.runs import checkpoints
from launcher.runs.directory import RunDirectory, Submission
from launcher.spec.options.training import Checkpoint


@pytest.fixture
def submission():
    (run := RunDirectory(Path("run").absolute())).claim()
    return Submission(run, 1)


def save(attempt, step, best=False, **options):
    with checkpoints.new_checkpoint(attempt, step, best, Checkpoint(keep=2, **options)) as folder:
        (folder / "manifest.json").write_text(json.dumps({"time": step * 1000}))


def saved_steps(run, pattern="step-*"):
    """Return the steps of the checkpoints, or of the links to checkpoints, whose names match `pattern`."""
    return [int(folder.resolve().name[5:14]) for folder in sorted(run.checkpoints.glob(pattern))]


def test_the_newest_the_best_and_one_of_each_period_are_kept(submission):
    attempt = submission.claim_attempt()
    for step in range(1, 11):
        save(attempt, step, best=step == 2, keep_every="1h")
    assert saved_steps(submission.run) == [1, 2, 4, 8, 9, 10]
    assert saved_steps(submission.run, "[bl]*") == [2, 10]


def test_a_save_that_fails_leaves_everything_as_it_was(submission):
    save(attempt := submission.claim_attempt(), 1, best=True)
    before = sorted(submission.run.checkpoints.iterdir())
    with pytest.raises(OSError, match="full"), checkpoints.new_checkpoint(attempt, 2, True, Checkpoint(keep=1)):
        raise OSError("the disk is full")
    assert sorted(submission.run.checkpoints.iterdir()) == before
    assert saved_steps(submission.run, "latest") == [1]


def test_an_attempt_can_write_nothing_once_the_next_is_claimed(submission):
    old = submission.claim_attempt()
    with pytest.raises(FileNotFoundError), checkpoints.new_checkpoint(old, 9, True, Checkpoint(keep=1)):
        save(submission.claim_attempt(), 1, best=True)
    with pytest.raises(FileNotFoundError):
        old.fenced(submission).record("ended")
    with pytest.raises(FileExistsError):
        submission.claim_attempt(after=old)
    assert saved_steps(submission.run, "[bls]*") == [1, 1, 1]

import json
from math import nan
from pathlib import Path
from unittest.mock import Mock

import pytest
from driving import launcher, notices, status, submit, write_job

from launcher.runtime.checkpoint.format import Checkpoint
from launcher.runtime.checkpoint.saver import TRAINING, Saver
from launcher.spec.options import training

TASK_THAT_SCORES_NAN = """
import tiny_models, torch

class Task:
    score = "quality"

    def __init__(self, job): ...

    def dataset(self, split):
        return torch.rand(8, 3, 16, 16)

    def model(self):
        return tiny_models.Residual(2)

    def loss(self, model, images):
        return model(images).square().mean()

    def scores(self, model, images):
        return {"quality": torch.full([len(images)], torch.nan)}
"""


@pytest.fixture
def saver():
    return Saver({}, TRAINING, {}, "top1", 10, training.Checkpoint(), None, Mock())


def moves_best(saver, scores):
    return [saver.note_scores({"top1": score}) for score in scores]


def test_a_number_replaces_a_first_score_of_nan_and_nan_never_replaces_a_number(saver):
    assert moves_best(saver, [nan, -5.0, nan, -6.0, 1.0]) == [True, True, False, False, True]


@pytest.mark.parametrize(("stored", "expected"), [(nan, [True, True]), (2.0, [False, True])])
def test_a_restored_best_score_counts_unless_it_is_nan(saver, stored, expected):
    saver.restore(Checkpoint(TRAINING, {}, {}, {"best": {"score": stored}}))
    assert moves_best(saver, [1.0, 3.0]) == expected


@pytest.mark.verify
def test_a_pruning_run_whose_every_score_is_nan_completes_and_can_be_evaluated_and_exported():
    Path("nan_task.py").write_text(TASK_THAT_SCORES_NAN)
    job = {"task": "nan_task:Task", "data": {"image_size": 16}, "train": {"epochs": 2, "batch_size": 4}}
    run = submit(write_job("job.yaml", job, compress={"method": "magnitude", "keep_width": 0.5, "force": True}))
    assert status(run)["state"] == "completed" and status(run)["best_score"] is None
    assert "quality is not finite" in notices(run)
    assert (run / "checkpoints/best").resolve() == (run / "checkpoints/latest").resolve()
    assert json.loads(launcher("eval", run, "--json").stdout)["quality"] is None
    launcher("export", run, "small.pt2")

import random
import sys

import numpy as np
import pytest
import torch
from driving import PROJECT, launcher, write_job
from task_data import Prepared

from launcher import RequestError, load_job


class NoiseTask:
    """A user's task that is also its own dataset, whose samples draw from all three global random generators."""

    score = "near"

    def __init__(self, job, returns="near"):
        self.returns = returns

    def dataset(self, split):
        return self

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {"index": index, "drawn": torch.tensor([random.random(), np.random.rand(), torch.rand(())])}

    def model(self):
        return torch.nn.Linear(3, 1)

    def loss(self, model, batch):
        return batch["index"].float().mean()

    def scores(self, model, batch):
        return {"near": 2.0 * batch["index"]} if self.returns == "near" else {"near": torch.tensor(1.0)}


@pytest.fixture(autouse=True)
def _import_this_module_as_mine(monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])


def test_a_samples_draws_depend_on_neither_workers_nor_batches_and_leave_the_generators_alone():
    prepared, state = Prepared("task=mine:NoiseTask"), torch.get_rng_state()
    in_process, with_worker = (
        torch.cat([b["named drawn"] for b, _ in prepared.batches(size=n, steps=4 // n, workers=n - 1)]) for n in (1, 2)
    )
    assert torch.equal(in_process, with_worker) and len(in_process.unique()) >= 8
    assert torch.equal(state, torch.get_rng_state())


class RandomSplitTask(NoiseTask):
    def dataset(self, split):
        return torch.utils.data.random_split(range(40), [30, 10])[split == "val"]


def test_a_random_split_is_the_same_in_every_process():
    train, val = (set(dataset.samples) for dataset in Prepared("task=mine:RandomSplitTask").datasets.values())
    val_only = Prepared("task=mine:RandomSplitTask", splits=("val",))
    assert not train & val and val == set(val_only.datasets["val"].samples)


def test_scores_are_means_over_the_samples():
    assert Prepared("task=mine:NoiseTask").scores(lambda batch: None) == {"loss": 2, "near": 4, "samples": 5}


def test_mistakes_in_a_task_are_named():
    with pytest.raises(RequestError, match="one value for each sample"):
        Prepared("task=mine:NoiseTask", "task_args.returns=mean").scores(lambda batch: None)
    with pytest.raises(RequestError, match=r"task_args: .*unexpected keyword argument 'width'"):
        Prepared("task=mine:NoiseTask", "task_args.width=3")
    with pytest.raises(RequestError, match="method example_input"):
        Prepared("task=mine:NoiseTask").task.example_input()
    with pytest.raises(RequestError, match="has no score and no dataset"):
        Prepared("task=builtins:repr")
    assert "no module absent" in launcher("submit", write_job("job.yaml", {"task": "absent:Task"}), status=2).stderr


@pytest.mark.parametrize(
    ("job", "override", "message"),
    [
        ("demo", "task=detecton", "Did you mean detection"),
        ("demo", "task_args.size=3", "task of your own"),
        ("deblur", "model.args.width=3", "Move them to task_args"),
        ("demo", "video.frames=8", "is for task: video"),
        ("yolov3-coco", "augment.mixup=0.2", "would do nothing for task: detection"),
        ("yolov3-coco", "data.image_size=300", "multiple of 32"),
        ("yolov3-coco", "model.name=resnet50", "not a detection model"),
        ("deblur", "data.ten_crop=true", "would do nothing"),
    ],
)
def test_options_that_a_task_cannot_honour_are_refused(job, override, message):
    with pytest.raises(RequestError, match=message):
        load_job(PROJECT / f"jobs/{job}.yaml", [override])


class MatrixProductTask(NoiseTask):
    def __getitem__(self, index):
        return torch.eye(2) @ torch.eye(2)


def test_samples_are_made_at_full_precision_under_autocast():
    prepared = Prepared("task=mine:MatrixProductTask")
    with torch.autocast("cpu", torch.bfloat16):
        assert next(prepared.batches("val"))[0]["alone"].dtype == torch.float32

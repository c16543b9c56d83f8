"""What every task inherits from the one loop."""

import json
from pathlib import Path

import pytest
import torch
from driving import PROJECT, largest_difference, launcher, metrics, require_horovod, submit, weights, write_job
from killing import killed_at

SHORT = {"epochs": 1, "max_steps": 6, "batch_size": 9, "precision": "fp32"}
JOBS = {
    "video": {
        "data": {"root": "generated", "image_size": 16, "max_val_samples": 7},
        "video": {"frames": 4, "val_clips": 2},
        "model": {"name": "tiny_models:of_clips"},
    },
    "detection": {
        "data": {
            "root": "generated",
            "image_size": 64,
            "train_sizes": [32, 96],
            "resize_every": 2,
            "max_val_samples": 7,
        },
        "detection": {"mosaic": 0.5, "min_score": 0},
        "model": {"name": "yolov4", "args": {"width": 0.03, "depth": 0.1}},
        "optimizer": {"lr": 0.001},
    },
    "segmentation": {
        "data": {"root": "generated", "image_size": 48, "max_val_samples": 7},
        "segmentation": {"scales": [0.5, 1], "flip": True},
        "model": {"name": "tiny_models:of_pixels"},
    },
    "deblurring:Deblurring": {
        "workdir": str(PROJECT / "jobs"),
        "data": {"image_size": 16, "max_val_samples": 7},
        "task_args": {"width": 4},
    },
}
# The input of the exported program, and the shapes of what it returns.
EXPORTS = {
    "video": ((3, 3, 4, 16, 16), [(3, 3)]),
    "detection": ((1, 3, 64, 64), [(1, 252, 4), (1, 252, 3)]),
    "segmentation": ((1, 3, 30, 70), [(1, 4, 30, 70)]),
    "deblurring:Deblurring": ((1, 3, 24, 40), [(1, 3, 24, 40)]),
}


def job_of(task):
    common = {"task": task, "train": SHORT, "resources": {"ranks_per_node": 3}, "checkpoint": {"every_steps": 2}}
    return write_job("job.yaml", JOBS[task] | common)


def scores(line):
    return {name: value for name, value in line.items() if name not in ("time", "split")}


def each_task(quick):
    return [pytest.param(task, marks=[] if task == quick else [pytest.mark.verify]) for task in JOBS]


@pytest.mark.parametrize("task", each_task(quick="detection"))
def test_a_killed_run_ends_as_an_unbroken_one_and_three_ranks_score_as_one(task):
    unbroken, killed = submit(job := job_of(task)), killed_at([5], job)
    logged = scores(metrics(unbroken, "val")[-1])
    assert largest_difference(weights(unbroken), weights(killed)) == 0 and scores(metrics(killed, "val")[-1]) == logged
    alone = json.loads(launcher("eval", unbroken, "resources.ranks_per_node=1", "--json", "--draw", "drawn").stdout)
    assert scores(alone) == pytest.approx(logged, rel=1e-5) and logged["samples"] == 7
    assert len(list(Path("drawn").glob("*.jpg"))) == 7
    assert Path(launcher("report", unbroken).stdout.strip()).read_text().count("data:image/jpeg") == 4


@pytest.mark.parametrize("task", each_task(quick="deblurring:Deblurring"))
def test_the_export_takes_other_batches(task):
    launcher("export", submit(job_of(task), "resources.ranks_per_node=1"), "model.pt2")
    output = torch.export.load("model.pt2").module()(torch.rand(EXPORTS[task][0]))
    assert [part.shape for part in (output if isinstance(output, tuple) else [output])] == EXPORTS[task][1]


@pytest.mark.verify
@pytest.mark.parametrize("task", JOBS)
def test_horovod_reaches_the_weights_of_ddp(task):
    require_horovod()
    runs = [submit(job_of(task), "resources.ranks_per_node=2", f"backend={name}") for name in ("ddp", "horovod")]
    assert largest_difference(*map(weights, runs)) < 1e-5


@pytest.mark.verify
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp16-master", "fp16-pure"])
@pytest.mark.parametrize("task", JOBS)
def test_every_precision_trains(task, precision):
    run = submit(job_of(task), "resources.ranks_per_node=1", f"train={{precision: {precision}, max_steps: 3}}")
    assert metrics(run, "val")[-1]["loss"] > 0

"""The other tasks and compression, on a GPU. They need no data and no network."""

import json

import pytest
import torch
from driving import PROJECT, launcher, metrics

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
EXTRAS = {"kinetics": "av", "yolov3-coco": "pycocotools", "yolov4-coco": "pycocotools", "quantize": "torchao"}


@pytest.mark.parametrize("name", [*EXTRAS, "segmentation", "prune-csgd", "prune-aofp"])
def test_a_job_trains_on_the_gpu_and_eval_repeats_its_score(name, tmp_path):
    pytest.importorskip(EXTRAS.get(name, "torch"), reason="needs the task's extra")
    launcher("submit", PROJECT / f"jobs/{name}.yaml", "--smoke", "--run-dir", run := tmp_path / "run")
    assert '"device": "cuda"' in (run / "events.jsonl").read_text()
    again = json.loads(launcher("eval", run, "--checkpoint", "latest", "--json").stdout)
    assert again["loss"] == pytest.approx(metrics(run, "val")[-1]["loss"], rel=1e-3)

"""Pruning and quantizing a trained ResNet-18 on Imagenette. Each test prints its scores for docs/measurements.md."""

import json

import pytest
import torch
from driving import PROJECT, launcher, metrics, notices, submit
from torch.utils.flop_counter import FlopCounterMode
from torchvision import datasets, transforms

pytestmark = pytest.mark.verify

SIDE = 64


@pytest.fixture(scope="module")
def common(samples):
    return [f"data={{root: {samples / 'imagenette'}, image_size: {SIDE}}}", "resources.ranks_per_node=2"]


@pytest.fixture(scope="module")
def trained(common, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained") / "run"
    return submit(PROJECT / "jobs/finetune.yaml", *common, "train.epochs=6", "optimizer.lr=5e-4", "--run-dir", run)


@pytest.fixture(scope="module")
def photos(samples):
    steps = [transforms.Resize(int(SIDE / 0.875)), transforms.CenterCrop(SIDE), transforms.ToTensor()]
    prepare = transforms.Compose([*steps, transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    return next(iter(torch.utils.data.DataLoader(datasets.ImageFolder(samples / "imagenette/val", prepare), 500)))


def exported(run, photos, *flags):
    """Export the run, and return the .pt2 file's logits, top-1, FLOPs and bytes, measured with plain torch."""
    launcher("export", run, file := run / "model.pt2", *flags)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        logits = torch.export.load(file).module()(photos[0])
    return logits, (logits.argmax(1) == photos[1]).sum().item() / 5, counter.get_total_flops(), file.stat().st_size


def check_pruned(name, run, trained, photos):
    """Check that pruning has met its FLOP budget, and return the points of top-1 that it has cost."""
    (_, before, flops, _), (_, after, left, _) = exported(trained, photos), exported(run, photos)
    last = metrics(run, "val")[-1]["top1"]
    print(f"\n{notices(run)}\n{name}: {1 - left / flops:.1%} fewer FLOPs; top-1 {before} to {after} (last: {last})")
    assert left <= 0.65 * flops
    return before - after


def test_centripetal_sgd_trims_without_loss(common, trained, photos):
    # A tolerance that nothing meets leaves the model as it is just before the trim.
    job = PROJECT / "jobs/prune-csgd.yaml"
    run = submit(job, *common, f"model.weights={trained}", "compress.tolerance=1e-30", status=1)
    merged = exported(run, photos, "--checkpoint", "latest")[0]
    step = metrics(run, "train")[-1]["step"]
    launcher("resume", run, "compress.tolerance=null", f"train.max_steps={step}", "--wait")
    change = (exported(run, photos, "--checkpoint", "latest")[0] - merged).abs().max().item()
    print(f"\nThe trim changes a logit of the 500 photos by at most {change:.1e}")
    launcher("resume", run, "train.max_steps=null", "--wait")
    assert change <= 1e-3 and check_pruned("csgd", run, trained, photos) <= 5


def test_oracle_pruning_loses_at_most_five_points(common, trained, photos):
    run = submit(PROJECT / "jobs/prune-aofp.yaml", *common, f"model.weights={trained}")
    assert check_pruned("aofp", run, trained, photos) <= 5


def test_magnitude_pruning_with_the_same_budget(common, trained, photos):
    run = submit(PROJECT / "jobs/prune-csgd.yaml", *common, f"model.weights={trained}", "compress.method=magnitude")
    check_pruned("magnitude", run, trained, photos)


def test_the_int8_model_is_small_and_nearly_as_good(common, trained, photos):
    run = submit(PROJECT / "jobs/quantize.yaml", *common, f"model.weights={trained}")
    (_, before, _, size), (_, after, _, smaller) = exported(trained, photos), exported(run, photos)
    print(f"\n{notices(run)}\nint8: {size / smaller:.2f} times smaller; top-1 {before} to {after}")
    assert size >= 3.5 * smaller and after >= before - 2
    assert json.loads((run / "compression.json").read_text())["after"]["score"] == pytest.approx(after, abs=1)

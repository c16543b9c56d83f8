"""The shipped ImageNet job, on real photos and two nodes."""

from pathlib import Path

import pytest
from driving import PROJECT, largest_difference, launcher, metrics, weights


@pytest.mark.verify
def test_imagenet_in_apptainer_ends_with_the_weights_that_an_earlier_release_gives(cluster, inside, samples, earlier):
    launcher("data", "pack", samples / "imagenette", "pack", env=earlier)
    options = ["resources={nodes: 2, gpus_per_node: 0}", "train.max_steps=3", "data.max_val_samples=64"]
    options.append("env.MASTER_ADDR=node1")  # The earlier release would use Slurm's name for the node.
    arguments = [PROJECT / "jobs/imagenet.yaml", *options, *inside("apptainer", trainer=True), "--wait"]
    old, new = (
        cluster.submit(*arguments, env=env | {"IMAGENET_DIR": str(Path("pack").absolute())}) for env in (earlier, {})
    )
    assert (old / "code/launcher/launch/supervisor.py").exists() and (new / "code/launcher/launch/supervisor").is_dir()
    assert largest_difference(weights(old), weights(new)) == 0
    assert metrics(old, "val")[-1]["loss"] == metrics(new, "val")[-1]["loss"]

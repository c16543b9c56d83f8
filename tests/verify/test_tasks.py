"""Video, detection, segmentation and deblurring on real data. Each test prints what docs/measurements.md quotes."""

import json

import numpy as np
import pytest
from driving import PROJECT, launcher, metrics, submit
from PIL import Image

pytestmark = pytest.mark.verify


def scored(run, *arguments):
    return json.loads(launcher("eval", run, *arguments, "--json").stdout)


@pytest.mark.parametrize("yolo", ["yolov3", "yolov4"])
def test_a_narrowed_yolo_overfits_sixteen_photos(yolo, samples):
    run = submit(
        PROJECT / f"jobs/{yolo}-coco.yaml",
        f"data.root={samples / 'coco'}",
        "resources.ranks_per_node=2",
        "data={image_size: 320, train_sizes: null}",
        "detection={val_set: train2017, zoom: [1, 1], stretch: 0, mirror: 0, mosaic: 0}",
        "augment=null",
        "model.args={width: 0.25, depth: 0.25}",
        "train={epochs: 200, batch_size: 16, validate_every: 200}",
        "optimizer={name: adamw, lr: 0.004, lr_batch: null}",
        "schedule={name: cosine, warmup_epochs: 10}",
    )
    last = metrics(run, "val")[-1]
    print(f"\n{yolo} on its {last['samples']} training photos: AP50 {last['ap50']:.1f}, AP {last['ap']:.1f}")
    assert last["ap50"] > 50


def test_segmentation_beats_the_commonest_class_on_camvid(samples):
    run = submit(
        PROJECT / "jobs/segmentation.yaml",
        f"data.root={samples / 'camvid'}",
        "resources.ranks_per_node=2",
        "data.image_size=256",
        "segmentation.zoom=[0.75, 1.33]",
        "model.name=lraspp_mobilenet_v3_large",
        "train={epochs: 55, batch_size: 4, validate_every: 55}",
        "optimizer={name: adamw, lr: 0.003}",
    )
    masks = np.stack([Image.open(file) for file in (samples / "camvid/val/masks").iterdir()])
    commonest = 100 * np.bincount(masks[masks != 11]).max() / (masks != 11).sum()
    print(f"\nAlways the commonest class: mean IoU {commonest / 11:.1f}, pixel accuracy {commonest:.1f}")
    for line in (metrics(run, "val")[-1], scored(run, "segmentation={scales: [0.75, 1, 1.25], flip: true}")):
        print(f"LR-ASPP: mean IoU {line['miou']:.1f}, pixel accuracy {line['pixel_accuracy']:.1f}")
        assert line["miou"] > 20 and line["pixel_accuracy"] > commonest + 25


def test_video_beats_the_commonest_class_on_the_clips(samples):
    run = submit(
        PROJECT / "jobs/kinetics.yaml",
        f"data.root={samples / 'clips'}",
        "resources.ranks_per_node=2",
        "data.image_size=32",
        "video={frames: 8, frame_rate: 4}",
        "augment={color_jitter: 0.4, hue_jitter: 0.1}",
        "model.name=r3d_18",
        "train={epochs: 8, batch_size: 16, validate_every: 2}",
        "optimizer={name: adamw, lr: 0.0003, lr_batch: null}",
        "schedule={name: cosine, warmup_epochs: 0.5}",
    )
    counts = [len(list(folder.iterdir())) for folder in (samples / "clips/val").iterdir()]
    last, commonest = metrics(run, "val")[-1], 100 * max(counts) / sum(counts)
    print(f"\nR3D-18: {last['top1']}% of videos, {last['clip_top1']}% of clips; the commonest class: {commonest}%")
    assert last["top1"] >= commonest + 15


def test_the_example_task_sharpens_photos(samples):
    last = metrics(submit(PROJECT / "jobs/deblur.yaml", f"data.root={samples / 'imagenette'}"), "val")[-1]
    print(f"\nDeblurred: {last['psnr']:.2f} dB, from {last['psnr_blurred']:.2f}")
    assert last["psnr"] > last["psnr_blurred"] + 1

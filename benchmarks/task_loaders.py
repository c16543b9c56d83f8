"""Training samples per CPU-second on one core for video, detection and segmentation, beside the plain ways."""

import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from parts import results
from PIL import Image
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

from launcher import load_job
from launcher.data.loader import load_batches
from launcher.data.sampler import TrainSampler
from launcher.tasks.task import task_class

REPEATS, BATCH = 5, 8
CPU, JOBS = torch.device("cpu"), Path(__file__).parents[1] / "jobs"
if "SAMPLE_DATA" not in os.environ:
    sys.exit("This benchmark needs real samples: set SAMPLE_DATA (CONTRIBUTING.md says what it holds).")
SAMPLES = Path(os.environ["SAMPLE_DATA"]).resolve()


def ours(file: str, *overrides: str) -> Iterator[object]:
    job = load_job(JOBS / file, ["augment=null", *overrides])
    facts, sources = (kind := task_class(job.task)).scan_data(job, ("train",), None, lambda notice: None, map)
    dataset = kind(job, facts, CPU).dataset("train", sources["train"])
    sampler = TrainSampler(len(dataset), BATCH, None, [job.data.image_size], 0, 0, 1)
    return load_batches(dataset, sampler.batch_requests(range(10**6)), sampler.max_batch_bytes, 0, CPU)


def batched(items: list[Any], sample: Callable[[Any], torch.Tensor]) -> Iterator[object]:
    """They too stay uint8."""
    samples = map(sample, cycle(items))
    while True:
        yield torch.stack(list(islice(samples, BATCH)))


def plain_video(folder: Path) -> Iterator[object]:
    transform = v2.Compose([v2.Resize((128, 171)), v2.RandomHorizontalFlip(), v2.RandomCrop(112)])

    def clip(file: Path) -> torch.Tensor:
        with av.open(str(file)) as container:
            stream, frames = container.streams.video[0], list[np.ndarray]()
            stream.codec_context.thread_count = 1
            start = random.uniform(0, stream.duration * stream.time_base - 17 / 15)
            container.seek(int(start / stream.time_base), stream=stream)
            for frame in container.decode(stream):
                if frame.time >= start + len(frames) / 15:
                    frames.append(frame.to_ndarray(format="rgb24"))
                if len(frames) == 16:
                    break
        return transform(torch.from_numpy(np.stack(frames + frames[-1:] * (16 - len(frames)))).permute(0, 3, 1, 2))

    return batched(sorted(folder.glob("*/*")), clip)


def plain_detection(root: Path) -> Iterator[object]:
    jitter = [v2.ScaleJitter((416, 416), (0.5, 1.5)), v2.RandomCrop(416, pad_if_needed=True)]
    steps = v2.Compose([*jitter, v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(), v2.PILToTensor()])
    coco = datasets.CocoDetection(
        root / "train2017", str(root / "annotations/instances_train2017.json"), transforms=steps
    )
    photos = datasets.wrap_dataset_for_transforms_v2(coco, target_keys=("boxes", "labels"))
    return batched(list(range(len(photos))), lambda index: photos[index][0])


def plain_segmentation(folder: Path) -> Iterator[object]:
    crop = v2.RandomCrop(352, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0})
    steps = v2.Compose([v2.ScaleJitter((480, 360), (0.5, 1.67)), crop, v2.RandomHorizontalFlip(), v2.PILToTensor()])

    def pair(file: Path) -> torch.Tensor:
        mask = tv_tensors.Mask(Image.open(folder / "masks" / f"{file.stem}.png"))
        return steps(Image.open(file).convert("RGB"), mask)[0]

    return batched(sorted((folder / "images").iterdir()), pair)


def compare(name: str, title: str, batches: int, loaders: dict[str, Iterator[object]]) -> None:
    def rate(loader: Iterator[object]) -> float:
        began = time.process_time()
        return sum(BATCH for _ in islice(loader, batches)) / (time.process_time() - began)

    rounds = [{who: rate(loader) for who, loader in loaders.items()} for _ in range(1 + REPEATS)][1:]
    title = f"{title} per CPU-second on one core of {results.processor()}"
    results.show(f"loader-{name}", title, {who: [rates[who] for rates in rounds] for who in loaders})


torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as scratch:
    Path(scratch, "train").symlink_to(videos := SAMPLES / "clips-fullsize")
    clips = ours("kinetics.yaml", f"data.root={scratch}", f"runs_dir={scratch}")
    compare("video", "Clips", 6, {"PyAV with torchvision": plain_video(videos), "launcher": clips})
boxes = ours("yolov3-coco.yaml", f"data.root={SAMPLES / 'coco'}")
compare("detection", "Images with boxes", 16, {"torchvision": plain_detection(SAMPLES / "coco"), "launcher": boxes})
masks = ours("segmentation.yaml", f"data.root={SAMPLES / 'camvid'}")
plain = plain_segmentation(SAMPLES / "camvid/train")
compare("segmentation", "Images with masks", 16, {"torchvision": plain, "launcher": masks})

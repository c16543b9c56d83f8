"""Training images per CPU-second on one core, beside torchvision's ImageFolder, on full-size ImageNet JPEGs."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torchvision import datasets, transforms

from launcher.data.folder import class_folders, list_images
from launcher.data.images import TrainingImages
from launcher.data.loader import load
from launcher.data.sampler import TrainSampler

REPEATS, EPOCHS, BATCH = 5, 4, 50
if "SAMPLE_DATA" not in os.environ:
    sys.exit("The loader benchmark needs real photos: set SAMPLE_DATA (CONTRIBUTING.md says what it holds).")
FOLDER = Path(os.environ["SAMPLE_DATA"], "imagenet-fullsize")


def plain() -> int:
    crop = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    prepare = transforms.Compose([*crop, transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    loader = torch.utils.data.DataLoader(datasets.ImageFolder(FOLDER, prepare), BATCH, shuffle=True)
    return sum(len(labels) for _ in range(EPOCHS) for _, labels in loader)


def ours() -> int:
    dataset = TrainingImages(list_images(FOLDER, class_folders(FOLDER), "", print), 0)
    sampler = TrainSampler(len(dataset), BATCH, None, 224, 0, 0, 1)
    batches = load(dataset, sampler.orders(range(EPOCHS * sampler.steps_per_epoch)), 0, torch.device("cpu"))
    return sum(len(batch.tensors["label"]) for batch in batches)


def rate(loader: Callable[[], int]) -> float:
    began = time.process_time()
    return loader() / (time.process_time() - began)


torch.set_num_threads(1)
theirs, mine = map(statistics.median, zip(*[(rate(plain), rate(ours)) for _ in range(REPEATS)], strict=True))
print(f"torchvision {theirs:6.0f} images per CPU-second\nlauncher    {mine:6.0f}, {mine / theirs:.1f} times as many")

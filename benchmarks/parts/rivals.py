"""The other ways to load ImageNet. Each yields normalised images and labels on the device, without end."""

from collections.abc import Iterator
from pathlib import Path

import timm.data
import torch
from torchvision import datasets, transforms

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]
MEAN, STD = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD


def of_torchvision(folder: Path, batch: int, workers: int, device: torch.device) -> Batches:
    crop = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    photos = datasets.ImageFolder(folder, transforms.Compose([*crop, transforms.Normalize(MEAN, STD)]))
    options = {"num_workers": workers, "pin_memory": device.type == "cuda", "persistent_workers": workers > 0}
    loader = torch.utils.data.DataLoader(photos, batch, shuffle=True, drop_last=True, **options)
    while True:
        yield from ((x.to(device, non_blocking=True), y.to(device, non_blocking=True)) for x, y in loader)


def of_timm(folder: Path, batch: int, workers: int, device: torch.device) -> Batches:
    """With its prefetcher, which moves uint8, and the same augmentation as the others."""
    loader = timm.data.create_loader(
        timm.data.create_dataset("", str(folder)),
        (3, 224, 224),
        batch,
        is_training=True,
        color_jitter=None,
        interpolation="bilinear",
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
        device=device,
    )
    while True:
        yield from loader


def of_dali(folder: Path, batch: int, workers: int, device: torch.device) -> Batches:
    from nvidia.dali import Pipeline, fn
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    with (pipeline := Pipeline(batch, workers, device.index or 0)):
        jpegs, labels = fn.readers.file(file_root=str(folder), random_shuffle=True)
        crops = fn.resize(fn.decoders.image_random_crop(jpegs, device="mixed"), size=[224, 224])
        scaled = {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]}
        images = fn.crop_mirror_normalize(crops, mirror=fn.random.coin_flip(), output_layout="HWC", **scaled)
        pipeline.set_outputs(images, labels.gpu())
    for (loaded,) in DALIGenericIterator(pipeline, ["image", "label"]):
        yield loaded["image"].permute(0, 3, 1, 2), loaded["label"].flatten().long()


def of_nothing(folder: Path, batch: int, workers: int, device: torch.device) -> Batches:
    """The ceiling: one batch that is on the device already."""
    images = torch.randn(batch, 224, 224, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(100, (batch,), device=device)
    while True:
        yield images, labels

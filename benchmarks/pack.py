"""What a pack's index costs at ImageNet's size and at ten times that, and how fast a pack reads from the disk."""

import hashlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from parts import photos

from launcher.data.loader import load_batches
from launcher.data.pack.reader import INDEX_ROW, PackedImages
from launcher.data.pack.staging import copy_shard
from launcher.data.sampler import TrainSampler
from launcher.spec.pack import Split, open_pack
from launcher.tasks.classification.dataset import TrainingImages

IMAGENET, COLD_BYTES, COLD_SAMPLES = 1_281_167, 5e9, 8000


def private_megabytes(process: psutil.Process) -> float:
    return process.memory_full_info().uss / 1e6


def lengthened(pack: Path, samples: int) -> Split:
    """With an index that names the same few images again and again."""
    split = open_pack(pack).splits["train"]
    assert split.index is not None
    content = np.resize(np.fromfile(pack / split.index.file, INDEX_ROW), samples).tobytes()
    split.index.file, split.index.sha256 = "long.index", hashlib.sha256(content).hexdigest()
    split.shards[0].samples = samples
    (pack / split.index.file).write_bytes(content)
    return split


def index_costs(pack: Path, samples: int) -> None:
    split, me = lengthened(pack, samples), psutil.Process()
    before, began = me.memory_info().rss, time.perf_counter()
    source = PackedImages(pack, split, split.classes, "")
    opened = time.perf_counter() - began
    sampler = TrainSampler(samples, 256, None, [32], 0, 0, 1)
    batch_requests = sampler.batch_requests(range(400))
    next(batch_requests)
    shuffled, held = time.perf_counter() - began - opened, (me.memory_info().rss - before) / 1e6
    batches = load_batches(TrainingImages(source, 0), batch_requests, sampler.max_batch_bytes, 1, torch.device("cpu"))
    worker = [private_megabytes(me.children()[0]) for number, _ in enumerate(batches) if number in (20, 390)]
    print(
        f"{samples:10,} samples: opens in {opened:.2f} s, shuffles in {shuffled:.2f} s, holds {held:.0f} MB; "
        f"a worker grows by {worker[1] - worker[0]:.1f} MB over {370 * 256:,} images"
    )


def forget(pack: Path) -> None:
    for shard in pack.glob("*.tar"):
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_reads(pack: Path) -> None:
    split = open_pack(pack).splits["train"]
    source, size = PackedImages(pack, split, split.classes, ""), sum(shard.bytes for shard in split.shards)
    print(f"a pack of {size / 1e9:.1f} GB, dropped from the page cache:")
    for readers in (1, 8):
        forget(pack)
        chosen = np.random.default_rng(readers).permutation(len(source.labels))[:COLD_SAMPLES].tolist()
        began = time.perf_counter()
        with ThreadPoolExecutor(readers) as pool:
            shares = (chosen[first::readers] for first in range(readers))
            read = sum(pool.map(lambda share: sum(len(source.read(index)) for index in share), shares))
        seconds = time.perf_counter() - began
        print(
            f"  {readers} reader(s), at random: {len(chosen) / seconds:,.0f} images/s, {read / seconds / 1e6:,.0f} MB/s"
        )
    forget(pack)
    (copy := pack.with_name("staged")).mkdir()
    began = time.perf_counter()
    for shard in split.shards:
        copy_shard(shard, pack, copy)
    print(f"  staging by one rank, with checksums: {size / (time.perf_counter() - began) / 1e6:,.0f} MB/s")


with tempfile.TemporaryDirectory() as scratch:
    once = photos.linked(Path(scratch, "small/photos"), 1)
    for times in (1, 10):
        index_costs(photos.packed(once, "--short-side=32", "--raw"), times * IMAGENET)
    copies = int(COLD_BYTES // sum(photo.stat().st_size for photo in once.glob("train/*/*"))) + 1
    cold_reads(photos.packed(photos.linked(Path(scratch, "large/photos"), copies)))

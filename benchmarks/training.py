"""ResNet-50 from JPEG files to optimizer steps: a real run of ours, beside a plain loop and timm at its best.

Each contender has a process of its own. The rivals' loops are bare, with no logging and no wait for the device.
"""

import importlib.util
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import timm.optim
import torch
import torchvision
from parts import photos, results, rivals

import launcher
from launcher.cpus import usable_cpus
from launcher.data.loader import auto_workers
from launcher.runtime.precision import DTYPES, native_precisions

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
BATCH, STEPS = (256, 20) if ON_GPU else (32, 3)  # in each repeat
WARM_UPS, REPEATS = 2, 5
WORKERS = auto_workers(usable_cpus(), DEVICE)
SECONDS = 480  # on a GPU, no contender starts later, so that the whole fits in ten minutes


def rival(loader: Callable[..., rivals.Batches], root: Path, tuned: bool, compiled: bool) -> list[float]:
    torch.backends.cudnn.benchmark = True
    if tuned:
        model = timm.create_model("resnet50", num_classes=100).to(DEVICE, memory_format=torch.channels_last)
        optimizer = timm.optim.create_optimizer_v2(model, "momentum", 0.01, 1e-4, fused=True)
    else:
        model = torchvision.models.resnet50(num_classes=100).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4)
    dtype = DTYPES[native_precisions(DEVICE)[0] if tuned else "fp32"]
    forward = torch.compile(model) if compiled else model
    batches, rates = loader(root / "train", BATCH, WORKERS, DEVICE), []
    for _ in range(WARM_UPS + REPEATS):
        began = time.perf_counter()
        for images, labels in islice(batches, STEPS):
            with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
                logits = forward(images.contiguous(memory_format=torch.channels_last) if tuned else images)
                loss = torch.nn.functional.cross_entropy(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()
        rates.append(BATCH * STEPS / (time.perf_counter() - began))
    return rates[WARM_UPS:]


def ours(root: Path, *overrides: str) -> list[float]:
    warnings.simplefilter("ignore")
    train = f"{{batch_size: {BATCH}, max_steps: {STEPS * (WARM_UPS + REPEATS) + 1}, log_every: {STEPS}}}"
    job = [f"data.root={root}", f"train={train}", f"resources.gpus_per_node={int(ON_GPU)}", "optimizer.lr=0.01"]
    (file := root.with_name("job.yaml")).write_text("runs_dir: runs\nworkdir: .\n")
    run = launcher.submit(launcher.load_job(file, [*job, *overrides]), local=True)
    if (final := run.wait()).state != "completed":
        raise RuntimeError(final.reason)
    lines = [line for line in run.metrics() if line["split"] == "train" and line["step"] % STEPS == 0]
    return [line["samples_per_second"] for line in lines[WARM_UPS:]]


def compare(scratch: Path) -> None:
    began = time.monotonic()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(scratch / "kernels"))  # many are the same for all
    files = photos.linked(scratch / "photos", BATCH * STEPS * (WARM_UPS + REPEATS + 1) // 100 + 1)
    pack = photos.packed(files, "--short-side=375")
    contenders = {
        "plain torchvision loop": (rival, rivals.of_torchvision, files, False, False),
        "timm": (rival, rivals.of_timm, files, True, False),
        "timm, compiled": (rival, rivals.of_timm, files, True, True),
        "launcher": (ours, files),
        "launcher, compiled": (ours, files, "train.compile=true"),
        "launcher, compiled, packed at 375": (ours, pack, "train.compile=true"),
    }
    if ON_GPU:
        contenders["synthetic input, compiled"] = (rival, rivals.of_nothing, files, True, True)
        if importlib.util.find_spec("nvidia.dali"):
            contenders["DALI, compiled"] = (rival, rivals.of_dali, files, True, True)
        contenders["launcher, CUDA graphs, packed"] = (ours, pack, "train.compile=cuda-graphs")
        contenders["launcher, compiled, GPU decoding"] = (ours, files, "train.compile=true", "data.decode=gpu")
    rates = {}
    for name, call in contenders.items():
        if ON_GPU and time.monotonic() - began > SECONDS:
            print(f"{name}: no time is left")
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            if error := (outcome := process.submit(*call)).exception():
                print(f"{name} failed: {error}")
            else:
                rates[name] = outcome.result()
                print(f"{name}: done after {time.monotonic() - began:.0f} s", flush=True)
    where = torch.cuda.get_device_name() if ON_GPU else results.processor()
    results.show("training", f"ResNet-50 images per second, batch {BATCH}: {where}, {usable_cpus()} CPUs", rates)
    if len(rates) < len(contenders):
        raise SystemExit(1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder))

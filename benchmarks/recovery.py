"""What a stop, a crash and a checkpoint cost."""

import json
import os
import signal
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torchvision

import launcher
from launcher.runtime.checkpoint.background_writer import BackgroundWriter
from launcher.runtime.checkpoint.format import Checkpoint, write_checkpoint

REPEATS = 5
DEMO = Path(__file__).parents[1] / "jobs/demo.yaml"


def until(condition: Callable[[], Any]) -> Any:
    while not (result := condition()):
        time.sleep(0.02)
    return result


def stops_and_crashes(folder: Path) -> None:
    job = launcher.load_job(DEMO, ["train.epochs=1000", "train.log_every=1", "launch.max_restarts=100"])
    run = launcher.submit(job, run_dir=folder / "run", local=True)
    supervisor = psutil.Process(json.loads((run.path / "submissions/1/owner.json").read_text())["pid"])

    def events(name: str, since: float) -> list[float]:
        lines = map(json.loads, (run.path / "events.jsonl").read_text().splitlines())
        return [event["time"] for event in lines if event["event"] == name and event["time"] > since]

    def steps_after_restart(since: float, count: int) -> list[float]:
        began = until(lambda: events("training", since))[0]
        return until(lambda: (times := [m["time"] for m in run.metrics() if m["time"] > began])[count:] and times)

    stops, crashes, since = [], [], 0.0
    for _ in range(3):
        steps_after_restart(since, 3)
        rank = next(child for child in supervisor.children(recursive=True) if child.cmdline()[3:4] == ["train"])
        since = time.time()
        rank.kill()
        crashes.append(steps_after_restart(since, 3)[0] - since)
        since = time.time()
        supervisor.send_signal(signal.SIGUSR2)
        stops.append(until(lambda since=since: events("checkpoint", since))[0] - since)
    step = 64 / statistics.median(m["samples_per_second"] for m in run.metrics() if m["split"] == "train")
    run.cancel()
    print(f"the demo, signal to saved        {statistics.median(stops):6.2f} s, of which a step is {step:.2f} s")
    print(f"the demo, crash to the next step {statistics.median(crashes):6.2f} s")


def checkpoint_pause(folder: Path) -> None:
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    parts = {
        "model": model.state_dict(),
        "optimizer": {name: p.detach().clone() for name, p in model.named_parameters()},
    }
    writer, rows = BackgroundWriter(), []
    for _ in range(1 + REPEATS):
        began = time.perf_counter()
        with (folder / "plain.pt").open("wb") as file:
            torch.save(parts, file)
            file.flush()
            os.fsync(file.fileno())
        plain, began, done = time.perf_counter() - began, time.perf_counter(), []
        writer.write(parts, lambda copy, done=done: done.append(write_checkpoint(Checkpoint("", {}, {}, copy), folder)))
        pause, stall, tick = time.perf_counter() - began, 0.0, time.perf_counter()
        while not done:  # the writer may also hold up the loop by holding the interpreter
            time.sleep(0.001)
            stall, tick = max(stall, time.perf_counter() - tick), time.perf_counter()
        rows.append((plain, pause, stall, time.perf_counter() - began))
    plain, pause, stall, whole = map(statistics.median, zip(*rows[1:], strict=True))
    print(f"ResNet-50, torch.save and fsync  {plain:6.3f} s")
    print(f"ResNet-50, the loop's pause      {pause:6.3f} s, {pause / plain:.2f} of that; the first {rows[0][1]:.3f} s")
    print(f"  then {whole:.3f} s in the background, holding the loop up for {stall:.3f} s at most")


warnings.simplefilter("ignore")
with tempfile.TemporaryDirectory() as scratch:
    checkpoint_pause(Path(scratch))
    stops_and_crashes(Path(scratch))

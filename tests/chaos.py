"""Seeded faults at random moments, on three ranks with batch norm, dropout and loader workers."""

import contextlib
import random
import signal
import time
from pathlib import Path

import psutil
from driving import eventually, largest_difference, launcher, metrics, processes_of, records, submit, weights, write_job

from launcher import Run
from launcher.data.generated import GeneratedImages

FAULTS = ["kill a rank", "kill everything", "freeze a rank", "stop", "kill during a save"]
JOB = {
    "resources": {"ranks_per_node": 3},
    "launch": {"hang_timeout": "3s", "max_restarts": 1000},
    "data": {"root": "generated", "image_size": 16, "max_val_samples": 40, "workers": 1},
    "model": {"name": "faults:slow_to_save"},
    "train": {"batch_size": 100, "micro_batch_size": 20, "precision": "fp32", "log_every": 1},
    "optimizer": {"lr": 0.05},
    "checkpoint": {"every_steps": 3, "every": "1s"},
}


def ranks_of(run):
    trainers = [p for p in processes_of(run) if (p.info["cmdline"] or [])[1:4] == ["-m", "launcher", "train"]]
    pids = {process.pid for process in trainers}
    ranks = [process for process in trainers if process.info["ppid"] not in pids and process.info["environ"]]
    return sorted(ranks, key=lambda process: process.info["environ"]["RANK"])


def strike(fault, run, rng):
    ranks = eventually(lambda: ranks_of(run))
    if fault == "stop":
        return launcher("cancel", run)
    if fault == "kill during a save":
        while not any((run / "checkpoints").glob(f".step-*.attempt-{attempts(run)}.*.partial")):
            if not ranks[0].is_running():  # on a busy machine, a stall can be taken for a hang
                ranks = eventually(lambda: ranks_of(run))
            time.sleep(0.005)
    victims = {"kill everything": processes_of(run), "kill during a save": ranks[:1]}.get(fault) or [rng.choice(ranks)]
    for victim in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.SIGSTOP if fault == "freeze a rank" else signal.SIGKILL)


def attempts(run):
    return Run(run).status().attempts


def photos_and_pack():
    """Overrides for the generated images as files, and for the same packed and staged."""
    for split in ("train", "val"):
        source = GeneratedImages(split)
        for index, label in enumerate(source.labels):
            (folder := Path("photos", split, str(label))).mkdir(parents=True, exist_ok=True)
            (folder / f"{index}.jpg").write_bytes(source.read(index))
    launcher("data", "pack", "photos", "pack", "--shard-size=0.5")
    Path("disk").mkdir()
    return ["data.root=photos"], ["data.root=pack", "data.stage=disk"]


def survives(count, seed, packed):
    plain_data, struck_data = photos_and_pack() if packed else ([], [])
    rng = random.Random(seed)
    faults = rng.sample(FAULTS * (count // len(FAULTS)), count)
    # An epoch is 20 steps of 0.1 s, so the faults cannot use the run up.
    job = write_job("job.yaml", JOB, train=JOB["train"] | {"epochs": 2 * count})
    run = submit(job, *struck_data, wait=False)
    (run / "slow").touch()
    struck = 0
    for fault in faults:

        def training(struck=struck):
            attempt = attempts(run)
            report = records(run / f"attempts/{attempt}/progress.json")
            return attempt > struck and report and "starting" not in report[0] and attempt

        struck = eventually(training)
        time.sleep(rng.uniform(0, 1))
        strike(fault, run, rng)
        if fault in ("stop", "kill everything"):
            assert Run(run).wait(60).state == ("cancelled" if fault == "stop" else "failed")
            launcher("resume", run)
    (run / "slow").unlink()
    final = Run(run).wait(1200)
    assert (final.state, final.attempts > count) == ("completed", True)

    unbroken = submit(job, *plain_data, "checkpoint.every_steps=null")
    for which in ("latest", "best"):
        assert largest_difference(weights(run, which), weights(unbroken, which)) == 0
    for split in ("train", "val"):
        curve, expected = ([(line["step"], line["loss"]) for line in metrics(r, split)] for r in (run, unbroken))
        assert [step for step, _ in curve] == [step for step, _ in expected]
        assert max(abs(ours - theirs) for (_, ours), (_, theirs) in zip(curve, expected, strict=True)) < 1e-6
    eventually(lambda: not processes_of(run), 10)
    assert not list((run / "checkpoints").glob(".*"))

"""Injects seeded faults at random moments into a run of three ranks with batch norm, dropout and loader workers."""

import contextlib
import random
import signal
import time
from pathlib import Path

import psutil
from driving import eventually, largest_difference, launcher, metrics, processes_of, records, submit, weights, write_job

from launcher import Run
from launcher.data.generated_images import GeneratedImages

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
    """Return the run's rank processes in order of rank, without the loader workers that they have forked."""
    trainers = [p for p in processes_of(run) if (p.info["cmdline"] or [])[1:4] == ["-m", "launcher", "train"]]
    pids = {process.pid for process in trainers}
    ranks = [process for process in trainers if process.info["ppid"] not in pids and process.info["environ"]]
    return sorted(ranks, key=lambda process: process.info["environ"]["RANK"])


def inject_fault(fault, run, rng):
    ranks = eventually(lambda: ranks_of(run))
    if fault == "stop":
        return launcher("cancel", run)
    if fault == "kill during a save":
        while not any((run / "checkpoints").glob(f".step-*.attempt-{attempt_count(run)}.*.partial")):
            if not ranks[0].is_running():  # On a busy machine, a stall can be taken for a hang.
                ranks = eventually(lambda: ranks_of(run))
            time.sleep(0.005)
    victims = {"kill everything": processes_of(run), "kill during a save": ranks[:1]}.get(fault) or [rng.choice(ranks)]
    for victim in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.SIGSTOP if fault == "freeze a rank" else signal.SIGKILL)


def attempt_count(run):
    return Run(run).status().attempts


def write_photos_and_pack():
    """Write the generated images as files and as a pack. Return the overrides to train on each, the pack staged."""
    for split in ("train", "val"):
        source = GeneratedImages(split)
        for index, label in enumerate(source.labels):
            (folder := Path("photos", split, str(label))).mkdir(parents=True, exist_ok=True)
            (folder / f"{index}.jpg").write_bytes(source.read(index))
    launcher("data", "pack", "photos", "pack", "--shard-size=0.5")
    Path("disk").mkdir()
    return ["data.root=photos"], ["data.root=pack", "data.stage=disk"]


def check_run_survives_faults(count, seed, packed):
    """Check that a run with `count` faults ends as an unbroken run does. With `packed`, it reads a staged pack."""
    plain_data, faulty_data = write_photos_and_pack() if packed else ([], [])
    rng = random.Random(seed)
    faults = rng.sample(FAULTS * (count // len(FAULTS)), count)
    # An epoch is 20 steps of 0.1 s, so the run cannot finish before the last fault.
    job = write_job("job.yaml", JOB, train=JOB["train"] | {"epochs": 2 * count})
    run = submit(job, *faulty_data, wait=False)
    (run / "slow").touch()
    last_hit = 0  # The number of the last attempt that was given a fault.
    for fault in faults:

        def new_attempt_in_training(last_hit=last_hit):
            attempt = attempt_count(run)
            report = records(run / f"attempts/{attempt}/progress.json")
            return attempt > last_hit and report and "starting" not in report[0] and attempt

        last_hit = eventually(new_attempt_in_training)
        time.sleep(rng.uniform(0, 1))
        inject_fault(fault, run, rng)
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

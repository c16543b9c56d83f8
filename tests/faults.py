"""Models that bring about a fault. Files in the run directory switch them on."""

import os
import signal
import time
from pathlib import Path

import tiny_models

from launcher.data.generated import GeneratedImages


def _flag(name):
    return Path(os.environ["LAUNCHER_RUN_DIR"], name)


def paced(num_classes, pause=0.4):
    """Slow enough to be interrupted, while the file `slow` exists."""
    model, slow = tiny_models.stateful(num_classes), _flag("slow")
    model.register_forward_hook(lambda *_: time.sleep(pause) if slow.exists() else None)
    return model


def hanging_once(num_classes):
    model, passes = tiny_models.stateful(num_classes), iter(range(10**9))

    def stuck_on_rank_1(*_):
        if next(passes) == 6 and (os.environ["RANK"], os.environ["LAUNCHER_ATTEMPT"]) == ("1", "1"):
            time.sleep(600)

    model.register_forward_hook(stuck_on_rank_1)
    return model


def slow_at_everything_but_training(num_classes):
    """Validation takes seven seconds, and so does the first save."""
    model, fsync, delays = tiny_models.plain(num_classes), os.fsync, [7]
    model.register_forward_hook(lambda *_: None if model.training else time.sleep(0.7))
    os.fsync = lambda descriptor: (time.sleep(delays.pop() if delays else 0), fsync(descriptor))[1]
    return model


def frozen_before_its_second_rename(num_classes):
    rename, seen = Path.rename, []

    def freezing(source, target):
        if os.environ["LAUNCHER_ATTEMPT"] == "1" and Path(target).name.startswith("step-"):
            seen.append(target)
            if len(seen) == 2:
                _flag("frozen").write_text(str(os.getpid()))
                signal.raise_signal(signal.SIGSTOP)  # to this thread, which would otherwise run on a little
        return rename(source, target)

    Path.rename = freezing
    return tiny_models.stateful(num_classes)


def slow_to_save(num_classes):
    """So that a kill can land inside a save."""
    fsync = os.fsync
    os.fsync = lambda descriptor: (time.sleep(0.02), fsync(descriptor))[1]
    return paced(num_classes, 0.05)


def starving_on_rank_1(num_classes):
    if os.environ["RANK"] == "1":
        read = GeneratedImages.read
        GeneratedImages.read = lambda source, index: (time.sleep(0.1), read(source, index))[1]
    return tiny_models.plain(num_classes)


def noting_sizes(num_classes):
    model = tiny_models.stateful(num_classes)
    model.register_forward_pre_hook(lambda _, given: print("side", model.training, given[0].shape[-1]))
    return model

"""For a user's own script: learning of a stop, and reporting progress. It needs only Python's own library."""

import faulthandler
import json
import os
import sys
import time
from pathlib import Path

_beat_at = 0.0


def should_stop() -> bool:
    """Whether to save now, and exit with status 75. Outside a run it is always False.

    Once torch.distributed is initialised this is a collective, so that all ranks stop on one step: call it on each.
    """
    stop_file = os.environ.get("LAUNCHER_STOP_FILE")
    if stop_file is None:
        return False
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return Path(stop_file).exists()
    answer = [dist.get_rank() == 0 and Path(stop_file).exists()]
    dist.broadcast_object_list(answer, src=0)
    return answer[0]


def heartbeat(step: int) -> None:
    """Report that `step` steps are done. From the first call on, `launch.hang_timeout` without another is a hang."""
    global _beat_at
    if "LAUNCHER_PROGRESS_FILE" not in os.environ or time.monotonic() < _beat_at:
        return
    _beat_at = time.monotonic() + 0.5
    dump_stacks_unless_called_again()
    if os.environ.get("RANK") == "0":
        file = Path(os.environ["LAUNCHER_PROGRESS_FILE"])
        scratch = file.with_suffix(".partial")
        scratch.write_text(json.dumps({"step": int(step)}))
        scratch.replace(file)


def allowed_silence(hang_timeout: float, starting: bool) -> float:
    """A short timeout is stretched until the trainer's first step: importing torch from a busy disk takes minutes."""
    return max(hang_timeout, min(10 * hang_timeout, 300)) if starting else hang_timeout


def dump_stacks_unless_called_again(starting: bool = False) -> None:
    """A timer, not a signal: it needs no way into a container, and fires even while C code holds the interpreter."""
    if seconds := os.environ.get("LAUNCHER_HANG_SECONDS"):
        faulthandler.dump_traceback_later(allowed_silence(float(seconds), starting), file=2)

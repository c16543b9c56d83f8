"""Ends every process of an attempt on this host, however the supervisor itself ends.

It runs as a process of its own, and acts when its standard input closes, which even SIGKILL brings about. The
supervisor writes the ranks' process groups there. Processes that left those groups are found by their environment.
"""

import contextlib
import os
import sys
import time

import psutil

TAG = "LAUNCHER_TAG"
TERM_SECONDS = 2


def tagged(tag: str, groups: set[int]) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            belongs = os.getpgid(process.pid) in groups or process.environ().get(TAG) == tag
            if belongs and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def reap(tag: str, groups: set[int]) -> None:
    deadline = time.monotonic() + TERM_SECONDS
    # TERM first: srun passes it on to the other nodes, which it cannot do with KILL.
    for process in tagged(tag, groups):
        with contextlib.suppress(psutil.Error):
            process.terminate()
            process.resume()  # a frozen rank then dumps its stack
    while (left := tagged(tag, groups)) and time.monotonic() < deadline + TERM_SECONDS:
        for process in left if time.monotonic() > deadline else ():
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


if __name__ == "__main__":
    reap(sys.argv[1], {int(line) for line in sys.stdin})

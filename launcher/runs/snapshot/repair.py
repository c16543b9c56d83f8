"""Points the user's environments back at the checkout. The batch script runs this if it ends during `setup`."""

import sys
from pathlib import Path

from launcher.runs.directory import RunDirectory
from launcher.runs.snapshot.environments import point_back_at_checkout
from launcher.runs.snapshot.links import LinkWatch
from launcher.runs.snapshot.locations import Snapshot

if __name__ == "__main__":
    run = RunDirectory(Path(sys.argv[1]))
    snapshot = Snapshot.from_run(run)
    for notice in point_back_at_checkout(snapshot, run.job(), LinkWatch(snapshot).targets, snapshot.taken_at()):
        sys.stderr.write(f"{notice}\n")

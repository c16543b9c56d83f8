"""What the supervisor does around each attempt, so that a run changes nothing outside its snapshot in silence."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from launcher.runs.snapshot import environments, links, own_files, working_copy
from launcher.runs.snapshot.locations import Snapshot
from launcher.spec.job import Job


class SnapshotGuard:
    """Watches one run's snapshot for a supervisor. `notify` records a notice, and is never given the same one twice."""

    def __init__(self, snapshot: Snapshot, job: Job, notify: Callable[[str], None]) -> None:
        self.snapshot, self.job, self._notify = snapshot, job, notify
        self._reported: set[str] = set()
        # The batch script ran `setup` in this same process, before the script became the supervisor.
        self._setup_began = psutil.Process().create_time() if job.setup else None

    @contextmanager
    def around_attempt(self) -> Iterator[None]:
        """Report what the block, or the job's `setup`, writes through links, and repair the user's environments."""
        snapshot = self.snapshot
        if not snapshot.checkout:
            yield
            return
        # A batch script has already done this, but `launcher run` in the foreground starts without one.
        if snapshot.shared:
            working_copy.unshare_files(snapshot.root)
        for name in self.job.outputs:  # `resume` can name outputs that the snapshot was taken without.
            own_files.make_output_folder(snapshot.start, name)
        watch, taken_at = links.LinkWatch(snapshot), snapshot.taken_at()

        def repair() -> list[str]:
            return environments.point_back_at_checkout(snapshot, self.job, watch.targets, taken_at)

        if self._setup_began:
            self._report(watch.written_since(self._setup_began) + repair())
            # The repair writes behind the links. A new watch starts after it, so that the attempt is not blamed.
            watch, self._setup_began = links.LinkWatch(snapshot), None
        try:
            yield
            notices = watch.changes()
        finally:
            repairs = repair()
        if snapshot.root.exists():  # A run that has been deleted has nowhere to record a notice.
            self._report(notices + repairs)

    def _report(self, notices: list[str]) -> None:
        """Record those of `notices` that have not been recorded yet."""
        for notice in (notice for notice in notices if notice not in self._reported):
            self._reported.add(notice)
            self._notify(notice)

    def after_completion(self) -> None:
        """Free the space that a sweep's completed run uses for files that it has not changed."""
        if self.snapshot.shared:
            outputs = {self.snapshot.start / name for name in self.job.outputs}
            working_copy.share_unchanged_files(self.snapshot.root, self.snapshot.shared, outputs)

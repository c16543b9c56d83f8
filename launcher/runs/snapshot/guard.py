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
        self._given: set[str] = set()
        # The batch script ran `setup` in this same process, before the script became the supervisor.
        self._setup_began = psutil.Process().create_time() if job.setup else None

    @contextmanager
    def around_attempt(self) -> Iterator[None]:
        """Report what the block, or the job's `setup`, writes through links, and repair the user's environments."""
        snapshot = self.snapshot
        if not snapshot.checkout:
            yield
            return
        if snapshot.shared:  # `launcher run` in the foreground has no batch script to do this
            working_copy.make_private(snapshot.root)
        for name in self.job.outputs:  # `resume` can add to them
            own_files.make_output_folder(snapshot.start, name)
        watch = links.LinkWatch(snapshot)
        if self._setup_began:
            self._report(watch, watch.written_since(self._setup_began))
            watch, self._setup_began = links.LinkWatch(snapshot), None  # The repair is not the attempt's change.
        yield
        self._report(watch, watch.changes())

    def _report(self, watch: links.LinkWatch, notices: list[str]) -> None:
        """Repair the user's environments, and give the user `notices` and a notice for each repair."""
        for environment in environments.point_back_at_checkout(self.snapshot, self.job, watch.links):
            notices.append(
                f"This job installed its snapshot into {environment}, which now points at {self.snapshot.checkout} "
                "instead. Install the project once before you submit: the ranks import it from the snapshot anyway."
            )
        for notice in (notice for notice in notices if notice not in self._given):
            self._given.add(notice)
            self._notify(notice)

    def after_completion(self) -> None:
        """Free the space that a sweep's completed run uses for files that it has not changed."""
        if self.snapshot.shared:
            working_copy.share_unchanged_files(self.snapshot.root, self.snapshot.shared)

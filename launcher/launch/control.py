"""Looking at a run from outside, waiting for it, and cancelling it."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from launcher.errors import RequestError
from launcher.launch import scheduler
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.owner import Owner
from launcher.runs.state import ACTIVE, Status, View, is_settled, last_word, status_of


def view_of(owner: Owner) -> View:
    alive = owner.is_alive()
    if alive is not None:
        return View("running" if alive else "gone")
    if owner.job_id is None:
        return View("unknown", f"only {owner.host} can see its process") if owner.host else View("gone")
    view = scheduler.view_of(owner.job_id)
    # That the user's own allocation ended well says nothing of a run inside it.
    return View("gone") if view.state == "completed" and not owner.is_batch_job else view


def status(run: RunDirectory) -> Status:
    submission = run.last_submission()
    return status_of(submission, View("unknown") if is_settled(submission.events()) else view_of(submission.owner()))


def watch(run: RunDirectory) -> Iterator[Status]:
    """The status, again and again, ending with a final one. Slurm is asked less often the longer this takes."""
    began, ask_at, view, word = time.monotonic(), 0.0, View("unknown"), {}
    while True:
        submission = run.last_submission()
        owner, now = submission.owner(), time.monotonic()
        word, earlier = last_word(submission.events()), word
        if now >= ask_at or word != earlier or owner.job_id is None:
            view, ask_at = view_of(owner), now + min(60, 1 + (now - began) / 10)
        yield (current := status_of(submission, view))
        if current.state not in ACTIVE:
            return
        time.sleep(min(2, 0.1 + (now - began) / 300))


def following_submission(run: RunDirectory) -> Submission:
    """The next submission of a run that nobody else is running."""
    last = run.last_submission()
    owner, me = last.owner(), Owner.this_process()
    requeued = me.job_id is not None and owner.job_id == me.job_id and me.restarts > owner.restarts
    if not requeued and (current := status(run)).state in ACTIVE:
        raise RequestError(f"{run.path} is still {current.state}. Wait for it, or `launcher cancel` it first.")
    return last.next()


def cancel(run: RunDirectory) -> Status:
    """Let the ranks save and stop, and wait until they have. A run that has ended is left as it is."""
    if (current := status(run)).state not in ACTIVE:
        return current
    submission = run.last_submission()
    submission.cancel_file.touch()
    owner = submission.owner()
    if current.state == "pending" and owner.job_id:  # the user's own sbatch script, too, once it is requeued
        owner = Owner(owner.job_id)
    _alert(
        owner, has_ranks=current.state == "running" and last_word(submission.events()).get("event") == "attempt_started"
    )
    deadline = time.monotonic() + run.job().launch.stop_timeout + 30
    for current in watch(run):  # noqa: B007
        if time.monotonic() > deadline:
            break
    if owner.is_batch_job and owner.job_id:
        scheduler.cancel(owner.job_id)
    if current.state in ACTIVE and not owner.is_batch_job:
        # Its host is out of sight and does not answer. If it is alive, the cancel file will still stop it.
        submission.record("ended", state="cancelled", reason=f"its process on {owner.host} did not answer")
    return status(run)


def _alert(owner: Owner, has_ranks: bool) -> None:
    """The supervisor also looks for the cancel file, but NFS can hide that for a minute."""
    if owner.is_batch_job and owner.job_id:
        if has_ranks:
            scheduler.wake_supervisor(owner.job_id)
        elif error := scheduler.cancel(owner.job_id):
            raise RequestError(f"Slurm job {owner.job_id} could not be cancelled: {error}")
    elif owner.pid and owner.is_alive():
        with contextlib.suppress(ProcessLookupError):
            in_setup = not has_ranks and os.getsid(owner.pid) == owner.pid
            (os.killpg if in_setup else os.kill)(owner.pid, signal.SIGTERM)

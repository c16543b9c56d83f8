"""How `run` and a bare `train`, which nobody submitted, come by their run directory."""

from pathlib import Path

from launcher.errors import RequestError
from launcher.launch.control import following_submission
from launcher.launch.schedulers import current_owner
from launcher.runs.creation import create_run
from launcher.runs.directory import RunDirectory, Submission
from launcher.runs.lookup import runs_in
from launcher.spec.changes import check_same
from launcher.spec.job import Job


def take_over(job: Job, run_dir: Path | None, notices: list[str]) -> Submission:
    """Make a run for `job`, or continue the one that is at `run_dir`."""
    me = current_owner()
    if run_dir is None and me.restarts:
        # Slurm has requeued the script that started us. Its first start made the directory.
        earlier = (run for run in runs_in(Path(job.runs_dir)) if me.job_id in run.job_ids())
        run_dir = next((run.path for run in earlier if run.about()["name"] == job.name), None)
    if run_dir and RunDirectory(run_dir).exists():
        run = RunDirectory.open(run_dir)
        stored = run.job()
        requeued = me.restarts > 0 and me.job_id in run.job_ids()
        if requeued and run.last_submission().cancel_file.exists():
            raise RequestError(f"Slurm requeued this job, but {run_dir} was cancelled. `launcher resume` continues it.")
        if requeued and not job.resumable:
            raise RequestError("Slurm requeued this job, but a command starts again only with launch.resumable: true.")
        check_same(stored, job, run_dir)
        submission = following_submission(run)
        submission.claim(me)
        if requeued:  # so that its failures go on being counted
            submission.record("submitted", executor=me.scheduler_name, successor=True)
        # The stored code continues, so it gets only the keys that changed: an older release knows no newer ones.
        run.store_job(stored.with_changes_from(job), defaults=False)
    else:
        run, about_code = create_run(job, run_dir)
        submission, notices = Submission(run, 1), notices + about_code
        submission.claim(me)
    for message in notices:
        submission.record("notice", message=message)
    return submission

"""`copy_to`: a second copy of a finished run."""

import shutil
from pathlib import Path

from launcher.runs import files
from launcher.runs.directory import RunDirectory, Submission


def copy_finished(submission: Submission, folder: Path) -> str:
    """Just before the run is recorded as completed. Returns a notice: a failure here does not fail the run."""
    run = RunDirectory(submission.run.path.resolve())
    copy = RunDirectory(folder / run.path.name)
    scratch = files.scratch_beside(copy.path)
    try:
        if copy.path.resolve().is_relative_to(run.path):
            raise OSError("that is the run itself")
        if copy.path.exists() and copy.about() != run.about():
            raise OSError("something else is there")
        skipped = {str(run.path): [run.cache.name]}
        shutil.copytree(run.path, scratch, symlinks=True, ignore=lambda parent, names: skipped.get(str(parent), []))
        Submission(RunDirectory(scratch), submission.number).record("ended", state="completed", reason=None)
        earlier = copy.path.rename(files.scratch_beside(copy.path)) if copy.path.exists() else None
        scratch.rename(copy.path)
        if earlier:
            shutil.rmtree(earlier, ignore_errors=True)
    except OSError as error:
        shutil.rmtree(scratch, ignore_errors=True)
        return f"The run could not be copied to {copy.path}: {str(error)[:300]}. It is whole in {run.path}."
    return f"The run is copied to {copy.path}."

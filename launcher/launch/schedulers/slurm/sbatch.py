"""The Slurm executor. submitit renders and submits the script; a job's state and its requeueing are ours.

This leans on submitit's private methods, hence its narrow version range and the golden file in the tests.
"""

import contextlib
import io
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from submitit.core.utils import FailedJobError
from submitit.slurm.slurm import SlurmExecutor

from launcher.errors import RequestError
from launcher.launch.dependencies import Dependencies
from launcher.launch.environment import hidden_from_sbatch
from launcher.launch.plan import Plan, Planned, arrays
from launcher.launch.schedulers.slurm import commands as scheduler
from launcher.launch.schedulers.slurm.partitions import remedy_for
from launcher.runs.owner import Owner


class _Executor(SlurmExecutor):
    def __init__(self, plan: Plan, folder: str) -> None:
        super().__init__(folder)
        self.plan = plan
        # sbatch takes a backslash as an escape, even inside single quotes.
        options = {key: v.replace("\\", "\\\\") if isinstance(v, str) else v for key, v in plan.options.items()}
        # None removes a default: many sites reject submitit's wckey, and its five minutes are no one's time limit.
        self.update_parameters(
            **dict.fromkeys(("job_name", "time", "wckey")),
            use_srun=False,
            stderr_to_stdout=True,
            additional_parameters=options,
        )

    @classmethod
    def affinity(cls) -> int:
        return 2  # a dry run needs no srun

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        rendered = super()._make_submission_file_text("", uid).splitlines()
        header = [line for line in rendered if line.startswith("#SBATCH")]
        return "\n".join([self.plan.shebang, *header, "", *self.plan.lines, ""])

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        hidden = [word for name in hidden_from_sbatch(os.environ, self.plan.options) for word in ("-u", name)]
        return ["env", *hidden, *super()._make_submission_command(submission_file_path)]


def render(plan: Plan) -> str:
    return _Executor(plan, ".")._make_submission_file_text("", "")


def try_out(plan: Plan) -> tuple[bool, str]:
    return scheduler.try_out(render(plan), hidden_from_sbatch(os.environ, plan.options))


def start(planned: Planned, after: Dependencies) -> None:
    plan, submission = planned
    submission.set_owner(Owner(job_id=_submit(plan.after("afterok", after.job_ids()))))


def start_sweep(members: Sequence[Planned], after: Dependencies, at_once: int | None) -> None:
    """All of them, or none."""
    job_ids: list[str] = []
    try:
        for array, submissions in arrays(members, at_once):
            # A limit holds within one array, so several take turns.
            waiting = array.after("afterok", after.job_ids()).after("afterany", job_ids[-1:] if at_once else [])
            job_ids.append(_submit(waiting))
            for submission in submissions:
                submission.set_owner(Owner(job_id=f"{job_ids[-1]}_{submission.run.path.name}"))
    except RequestError:
        for job_id in job_ids:
            scheduler.cancel(job_id)
        raise


def _submit(plan: Plan) -> str:
    # submitit's own folder gets only its bookkeeping, and it prints sbatch's complaint as well as raising it.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        try:
            return _Executor(plan, folder)._submit_command("").job_id
        except FailedJobError as error:
            raise RequestError(f"Slurm refused the job:\n{error}\n{remedy_for(str(error))}") from None

"""Rendering and submitting a batch script, through submitit. The launcher tracks and requeues the job itself.

This leans on submitit's private methods, hence its narrow version range and the golden file in the tests.
"""

import contextlib
import io
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from submitit.core.utils import FailedJobError
from submitit.slurm.slurm import SlurmExecutor

from launcher.errors import RequestError
from launcher.launch.environment import enclosing_job_variables
from launcher.launch.schedulers.slurm.batch_scripts import BatchScript
from launcher.launch.schedulers.slurm.partitions import remedy_for

# Slurm sets these in a job with GPUs, and leaves them alone in one without.
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# sbatch lets SBATCH_* variables win over the script's header. All but these two are named after their option.
SBATCH_NAMES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}


class _Executor(SlurmExecutor):
    """submitit's Slurm executor, changed to submit our `script` in place of a pickled function."""

    def __init__(self, script: BatchScript, folder: str) -> None:
        super().__init__(folder)
        self.script = script
        # sbatch takes a backslash as an escape, even inside single quotes.
        options = {key: v.replace("\\", "\\\\") if isinstance(v, str) else v for key, v in script.options.items()}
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
        return "\n".join([self.script.shebang, *header, "", *self.script.lines, ""])

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        hidden = [word for name in hidden_from_sbatch(os.environ, self.script.options) for word in ("-u", name)]
        return ["env", *hidden, *super()._make_submission_command(submission_file_path)]


def render(script: BatchScript) -> str:
    return _Executor(script, ".")._make_submission_file_text("", "")


def test_only(script: BatchScript) -> tuple[bool, str]:
    """Return whether Slurm could run `script`, and what `sbatch --test-only` printed. Nothing is queued."""
    hidden = hidden_from_sbatch(os.environ, script.options)
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    done = subprocess.run(["sbatch", "--test-only"], input=render(script).encode(), env=env, capture_output=True)
    return not done.returncode, done.stderr.decode(errors="replace").strip()


def hidden_from_sbatch(names: Iterable[str], options: Iterable[str]) -> list[str]:
    """Return those of the variables `names` that belong to an enclosing job, or would override one of `options`."""
    names = set(names)
    overriding = {f"SBATCH_{SBATCH_NAMES.get(option, option).upper().replace('-', '_')}" for option in options}
    gpus = GPU_VARIABLES if "SLURM_JOB_ID" in names else ()
    return enclosing_job_variables(names) + sorted(names.intersection([*overriding, *gpus]))


def submit(script: BatchScript) -> str:
    """Queue `script`, and return its job id."""
    # submitit's own folder gets only its bookkeeping, and it prints sbatch's complaint as well as raising it.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        try:
            return _Executor(script, folder)._submit_command("").job_id
        except FailedJobError as error:
            raise RequestError(f"Slurm refused the job:\n{error}\n{remedy_for(str(error))}") from None

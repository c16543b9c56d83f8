"""`launcher resume`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from launcher.cli.arguments import AfterRuns, AtOnce, Overrides, RunName, Wait
from launcher.cli.output import sweeps
from launcher.cli.output.follow import report_submitted
from launcher.cli.output.printing import print_left_out, say
from launcher.errors import DamagedError, RequestError
from launcher.launch.dependencies import Dependencies
from launcher.launch.resume import resume_run
from launcher.launch.sweeps import retry_sweep
from launcher.runs.lookup import find_run_or_sweep
from launcher.runs.records import noting_damage
from launcher.runs.sweep import Sweep


def resume(
    run: RunName,
    overrides: Overrides = None,
    update_code: Annotated[bool, Option("--update-code", help="Use the current code, not the run's snapshot.")] = False,
    wait: Wait = False,
    after: AfterRuns = None,
    at_once: AtOnce = None,
) -> None:
    """Continue a run from its latest checkpoint, or continue a sweep's failed, cancelled and missing runs."""
    target = find_run_or_sweep(run)
    runs = target.runs() if isinstance(target, Sweep) else [target]
    # Without --after, a run that never started goes on waiting for the runs that it was submitted to follow.
    earlier: set[str] = set()
    for directory in runs:
        with noting_damage([]):  # Reading the run's status reports the damage.
            earlier.update(directory.last_submission().dependencies())
    if isinstance(target, Sweep) and not all(planned.events.exists() for planned in target.planned_runs()):
        earlier.update(path for path in target.metadata().get("after", ()) if Path(path).exists())
    dependencies = Dependencies.find(after or sorted(earlier))
    if not isinstance(target, Sweep):
        if at_once:
            raise RequestError(f"--at-once is for sweeps, and {run} is one run. Leave it out.")
        return report_submitted(resume_run(target, overrides or [], update_code, dependencies), wait)
    left_out: list[DamagedError] = []
    count = retry_sweep(target, overrides or [], update_code, dependencies, at_once, left_out)
    if left_out and not count:
        raise left_out[0]
    print_left_out(left_out)
    say(f"Retrying {count} of its runs." if count else "None of its runs has failed or been cancelled.")
    sweeps.report_submitted(target, wait)

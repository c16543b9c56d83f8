"""`launcher resume`."""

from typing import Annotated

import typer

from launcher.cli.arguments import AfterRuns, AtOnce, Overrides, RunName, Wait
from launcher.cli.output import sweeps
from launcher.cli.output.follow import announce
from launcher.cli.output.printing import say
from launcher.errors import RequestError
from launcher.launch import submit
from launcher.launch.dependencies import Dependencies
from launcher.launch.sweeps import retry_sweep
from launcher.runs.lookup import find
from launcher.runs.sweep import Sweep


def resume(
    run: RunName,
    overrides: Overrides = None,
    update_code: Annotated[bool, typer.Option("--update-code", help="Take a new snapshot of the code.")] = False,
    wait: Wait = False,
    after: AfterRuns = None,
    at_once: AtOnce = None,
) -> None:
    """Continue a run from its latest checkpoint, or those of a sweep's runs that failed or were cancelled."""
    found = find(run)
    runs = found.runs() if isinstance(found, Sweep) else [found]
    dependencies = Dependencies.find(
        after or sorted({path for one in runs for path in one.last_submission().dependencies()})
    )
    if not isinstance(found, Sweep):
        if at_once:
            raise RequestError(f"--at-once is for sweeps, and {run} is one run. Leave it out.")
        return announce(submit.resume_run(found, overrides or [], update_code, dependencies), wait)
    count = retry_sweep(found, overrides or [], update_code, dependencies, at_once)
    say(f"Retrying {count} of its runs." if count else "None of its runs has failed or been cancelled.")
    sweeps.announce(found, wait)

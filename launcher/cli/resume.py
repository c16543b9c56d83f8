"""`launcher resume`."""

from typing import Annotated

import typer

from launcher.cli.arguments import Overrides, RunName, Wait
from launcher.cli.follow import announce
from launcher.launch import submit
from launcher.runs.lookup import find_run


def resume(
    run: RunName,
    overrides: Overrides = None,
    update_code: Annotated[bool, typer.Option("--update-code", help="Take a new snapshot of the code.")] = False,
    wait: Wait = False,
) -> None:
    """Continue a run from its latest checkpoint, with its stored job and code."""
    announce(submit.resume(find_run(run), overrides or [], update_code), wait)

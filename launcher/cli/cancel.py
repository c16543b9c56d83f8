"""`launcher cancel`."""

from launcher.cli.arguments import RunName
from launcher.cli.printing import headline
from launcher.launch import control
from launcher.runs.lookup import find_run


def cancel(run: RunName) -> None:
    """Stop a run. The trainer saves first, so `resume` loses nothing."""
    print(headline(control.cancel(find_run(run))))

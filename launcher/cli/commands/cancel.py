"""`launcher cancel`."""

from launcher.cli.arguments import RunName
from launcher.cli.output import sweeps
from launcher.cli.output.printing import status_line
from launcher.launch import control
from launcher.launch.sweeps import cancel_sweep
from launcher.runs.lookup import find_run_or_sweep
from launcher.runs.sweep import Sweep


def cancel(run: RunName) -> None:
    """Stop a run or a sweep. The trainer saves first, so `resume` loses nothing."""
    if isinstance(target := find_run_or_sweep(run), Sweep):
        cancel_sweep(target)
        print(sweeps.results_table(target))
    else:
        print(status_line(control.cancel(target)))

"""Lets a resumable command survive SIGTERM, while the command's children can still be terminated.

rank.sh starts such a command with SIGTERM ignored, and Python loads this file at start-up. Children would inherit the
ignored signal, and `Process.terminate()` would then wait for ever. So this file installs a handler that does nothing,
which other programs do not inherit and which is removed in forked children.
"""

import os
import signal
import sys
from importlib import machinery, util


def _ignore_sigterm(number: int, frame: object) -> None:
    """Do nothing on SIGTERM, because the stop file tells the program when to save."""


def _restore_sigterm() -> None:
    """Restore the default action of SIGTERM, unless the program has installed its own handler."""
    if signal.getsignal(signal.SIGTERM) is _ignore_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
    signal.signal(signal.SIGTERM, _ignore_sigterm)
    signal.siginterrupt(signal.SIGTERM, False)
    os.register_at_fork(after_in_child=_restore_sigterm)

# This file hides the Python installation's own sitecustomize, so that module is run here.
_others = [folder for folder in sys.path if not folder.endswith("launch/shielded")]
if (_spec := machinery.PathFinder.find_spec("sitecustomize", _others)) and _spec.loader:
    _spec.loader.exec_module(util.module_from_spec(_spec))

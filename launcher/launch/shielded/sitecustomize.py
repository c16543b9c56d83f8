"""Python loads this at the start of a resumable command, which rank.sh starts with TERM ignored.

Children would inherit that, and `Process.terminate()` would then wait for ever. A handler is not passed on.
"""

import os
import signal
import sys
from importlib import machinery, util


def _shield(number: int, frame: object) -> None:
    """The stop file tells the program when to save."""


def _unshield() -> None:
    if signal.getsignal(signal.SIGTERM) is _shield:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
    signal.signal(signal.SIGTERM, _shield)
    signal.siginterrupt(signal.SIGTERM, False)
    os.register_at_fork(after_in_child=_unshield)

# The installation's own file of this name, which this one hides.
_others = [folder for folder in sys.path if not folder.endswith("launch/shielded")]
if (_spec := machinery.PathFinder.find_spec("sitecustomize", _others)) and _spec.loader:
    _spec.loader.exec_module(util.module_from_spec(_spec))

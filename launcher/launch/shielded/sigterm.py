"""Lets a resumable command and its helper processes survive Slurm's SIGTERM, while the command can still end them.

Slurm sends SIGTERM to every process of a job. rank.sh therefore starts the command with SIGTERM ignored, and its
children inherit that. So that `terminate()` still works, a SIGTERM that the command sends to such a child travels as
another signal, `SUBSTITUTE`. A program that installs its own handler, as a shell cannot, gets SIGTERM as usual.
"""

import _posixsubprocess
import os
import signal
import sys
from contextlib import suppress

TYPE_CHECKING = False  # importing `typing` would slow the start of every process
if TYPE_CHECKING:
    from typing import Any

SUBSTITUTE = 49  # a real-time signal of Linux, which ends a process and which no common library uses
_kill, _waitpid = os.kill, os.waitpid


def install() -> bool:
    """Replace the functions by which Python starts, signals and waits for a child. Return whether that was possible."""
    if sys.platform != "linux":  # No Slurm runs here, so the children need no protection.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return False
    os.kill, os.killpg, os.waitpid = kill, lambda group, number: kill(-group, number), waitpid
    _posixsubprocess.fork_exec = _with_sigterm_ignored(_posixsubprocess.fork_exec, 0, 5)
    if hasattr(os, "posix_spawn"):
        os.posix_spawn = _with_sigterm_ignored(os.posix_spawn, 1, 2)
    return True


def kill(pid: int, number: int) -> None:
    """Do what `os.kill` does, and follow a SIGTERM with `SUBSTITUTE` for each descendant that ignores it."""
    targets = []
    if number == signal.SIGTERM:
        targets = [pid] if pid > 0 else _members_of(-pid or os.getpgrp())
    protected = [target for target in targets if _is_protected_descendant(target)]
    _kill(pid, number)
    for target in protected:
        with suppress(ProcessLookupError):
            _kill(target, SUBSTITUTE)


def waitpid(pid: int, options: int) -> "tuple[int, int]":
    """Do what `os.waitpid` does, but report a child that `SUBSTITUTE` has ended as ended by SIGTERM."""
    pid, status = _waitpid(pid, options)
    return pid, int(signal.SIGTERM) if status == SUBSTITUTE else status


def _members_of(group: int) -> "list[int]":
    members = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            members += [int(name)] if os.getpgid(int(name)) == group else []
    return members


def _status_field(pid: int, name: str) -> str:
    """Return a field of /proc/PID/status, or `0` if the process has gone."""
    with suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as file:
        return next((line.split()[1] for line in file if line.startswith(f"{name}:")), "0")
    return "0"


def _is_protected_descendant(pid: int) -> bool:
    ignores_sigterm = int(_status_field(pid, "SigIgn"), 16) >> (signal.SIGTERM - 1) & 1
    while ignores_sigterm and pid > 1:
        pid = int(_status_field(pid, "PPid"))
        if pid == os.getpid():
            return True
    return False


def _with_sigterm_ignored(start: "Any", argv_position: int, environment_position: int) -> "Any":
    """Wrap `start`, which starts a program, so that the program ignores SIGTERM even if this process has a handler.

    A program inherits only that a signal is ignored, so this process ignores SIGTERM while it starts the program.
    """

    def start_protected(*arguments: "Any", **options: "Any") -> "Any":
        present = signal.getsignal(signal.SIGTERM)
        wanted: Any = signal.SIG_IGN
        if _starts_python_without_this_file(arguments[argv_position], arguments[environment_position]):
            wanted = present if callable(present) else lambda number, frame: None
        if present is None or present == wanted:
            return start(*arguments, **options)
        with suppress(ValueError):  # Only the main thread can change a handler.
            signal.signal(signal.SIGTERM, wanted)
        try:
            return start(*arguments, **options)
        finally:
            with suppress(ValueError):
                signal.signal(signal.SIGTERM, present)

    return start_protected


def _starts_python_without_this_file(argv: "Any", environment: "Any") -> bool:
    """Return whether `argv` starts a Python that will not load this file, and so could not end protected children."""
    words = [os.fsdecode(word) for word in argv or ()]
    has_path = "launch/shielded" in repr(os.environ.get("PYTHONPATH") if environment is None else environment)
    return any("python" in word for word in words) and (not has_path or bool({"-E", "-I", "-S"} & set(words[1:3])))


def protect_loader_workers(signal_handling: "Any") -> None:
    """Move the SIGTERM handler of torch's loader workers to `SUBSTITUTE`. That handler always ends the worker."""
    install_handlers: Any = getattr(signal_handling, "_set_worker_signal_handlers", None)

    def install_and_move_handlers() -> None:
        import ctypes

        install_handlers()
        sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
        sigaction(int(signal.SIGTERM), None, action)
        sigaction(SUBSTITUTE, action, None)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    if install_handlers:
        signal_handling._set_worker_signal_handlers = install_and_move_handlers

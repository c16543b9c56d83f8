"""The message for a command that needs torch, in the light install."""

import importlib.util
import sys

from launcher.errors import RequestError


def require_torch(command: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise RequestError(f"`launcher {command}` needs torch, which {sys.executable} lacks. Use the full install.")

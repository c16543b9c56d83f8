"""What a container runtime provides."""

from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Protocol

from launcher.spec.options.container import RUNTIMES, Mount


@dataclass(frozen=True)
class ContainerRequest:
    image: str  # as `Runtime.stored` names it
    mounts: list[Mount]
    cwd: Path
    gpus: bool
    args: list[str]
    scripts: Path  # the snapshot's `launch` folder


@dataclass(frozen=True)
class ContainerLaunch:
    """How a rank gets inside: by words in front of its program, or by flags of srun."""

    prefix: list[str] = field(default_factory=list)
    srun_flags: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)  # for the runtime itself


class Runtime(Protocol):
    def is_installed(self) -> bool: ...

    def stored(self, image: str, runs_dir: Path) -> str:
        """What `image` is called once it has been pulled."""

    def fetch(self, image: str, runs_dir: Path) -> None:
        """Make sure that this host has `image`, pulling it if need be. Raises RequestError."""

    def fetch_on_each_node(self, image: str, scripts: Path) -> list[str] | None:
        """The command that does so, for a runtime whose images are not on the shared file system."""

    def container_launch(self, request: ContainerRequest) -> ContainerLaunch: ...


def runtime_named(name: str) -> Runtime:
    return resolve_name(RUNTIMES[name].implementation)(name)

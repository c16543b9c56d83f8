"""Apptainer, and Singularity, whose flags are the same.

It already runs as the user, and shares /dev (InfiniBand, /dev/shm), the network and the environment.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from launcher.launch.containers.image_files import pull_once, pulled_file, require_file
from launcher.launch.containers.mounts import mount_flag
from launcher.launch.containers.runtime import ContainerLaunch, ContainerRequest
from launcher.spec.options.container import ADDRESS


@dataclass(frozen=True)
class Apptainer:
    program: str

    def is_installed(self) -> bool:
        return shutil.which(self.program) is not None

    def stored(self, image: str, runs_dir: Path) -> str:
        return str(pulled_file(image, runs_dir, ".sif")) if ADDRESS.match(image) else image

    def fetch(self, image: str, runs_dir: Path) -> None:
        if ADDRESS.match(image):
            pull_once(image, Path(self.stored(image, runs_dir)), lambda file: [self.program, "pull", str(file), image])
        else:
            require_file(image)

    def fetch_on_each_node(self, image: str, scripts: Path) -> None:
        return None

    def container_launch(self, request: ContainerRequest) -> ContainerLaunch:
        flags = [
            "--no-eval",
            *["--nv"] * request.gpus,
            # Root is mostly root of an enclosing container, without the privileges that root's usual mode needs.
            *["--userns"] * (os.getuid() == 0),
            f"--pwd={request.cwd}",
            *map(mount_flag, request.mounts),
        ]
        return ContainerLaunch(
            [
                "/bin/sh",
                str(request.scripts / "containers/apptainer.sh"),
                self.program,
                "exec",
                *flags,
                *request.args,
                request.image,
            ]
        )

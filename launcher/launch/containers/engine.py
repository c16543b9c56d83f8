"""Docker and Podman. engine.sh adds the flags that only the node knows: GPUs, InfiniBand, the environment."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch.containers.mounts import mount_flag
from launcher.launch.containers.runtime import ContainerLaunch, ContainerRequest

SCRIPT = Path(__file__).with_name("engine.sh")


@dataclass(frozen=True)
class Engine:
    program: str

    def is_installed(self) -> bool:
        return shutil.which(self.program) is not None

    def stored(self, image: str, runs_dir: Path) -> str:
        return image.removeprefix("docker://")

    def fetch(self, image: str, runs_dir: Path) -> None:
        if subprocess.run(self.fetch_on_each_node(image, SCRIPT.parents[1]), stdout=2, check=False).returncode:
            raise RequestError(
                f"container.image: {self.program} has no {image}, and could not pull it. "
                f"Check that it runs and the name is right, or make it with `launcher image build {self.program}`."
            )

    def fetch_on_each_node(self, image: str, scripts: Path) -> list[str]:
        return ["/bin/sh", str(scripts / "containers" / SCRIPT.name), self.program, "fetch", self.stored(image, Path())]

    def container_launch(self, request: ContainerRequest) -> ContainerLaunch:
        flags = [
            # One container a rank. To find each other, and for NCCL's and MPI's shared memory, they need the host's
            # network, /dev/shm (their own has 64 MB, which kills loader workers) and process ids.
            *("--network=host", "--ipc=host", "--pid=host", "--uts=host"),
            *self._as_the_user(),
            f"--workdir={request.cwd}",
            *map(mount_flag, request.mounts),
        ]
        script = request.scripts / "containers" / SCRIPT.name
        # Not the image's entry point, which may be a server or a shell.
        run = ["/bin/sh", str(script), self.program, "gpu" if request.gpus else "cpu", request.image]
        return ContainerLaunch(
            [*run, *flags, *request.args, "--entrypoint=/bin/sh", request.image, str(script.with_name("lifeline.sh"))]
        )

    def _as_the_user(self) -> list[str]:
        if self.program == "podman" and os.getuid() != 0:
            return ["--userns=keep-id", "--group-add=keep-groups", "--security-opt=label=disable"]
        return [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]

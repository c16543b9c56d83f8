"""Pyxis, which is flags of srun. Enroot's hooks, as the site has set them up, pass in GPUs and InfiniBand."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch.containers.image_files import pull_once, pulled_file, require_file
from launcher.launch.containers.runtime import ContainerLaunch, ContainerRequest
from launcher.launch.schedulers.slurm import srun


@dataclass(frozen=True)
class Pyxis:
    name: str

    def is_installed(self) -> bool:
        return srun.has_option("--container-image")

    def stored(self, image: str, runs_dir: Path) -> str:
        return image if image.startswith("/") else str(pulled_file(image, runs_dir, ".sqsh"))

    def fetch(self, image: str, runs_dir: Path) -> None:
        file = Path(self.stored(image, runs_dir))
        if image.startswith("/"):
            require_file(image)
        elif shutil.which("enroot"):  # if only the nodes have it, the supervisor pulls
            pull_once(
                image, file, lambda scratch: ["enroot", "import", "--output", str(scratch), enroot_address(image)]
            )

    def fetch_on_each_node(self, image: str, scripts: Path) -> None:
        return None

    def container_launch(self, request: ContainerRequest) -> ContainerLaunch:
        if odd := [path for m in request.mounts for path in (m.source, m.target) if set(path) & set(",: ")]:
            raise RequestError(f"Pyxis cannot mount {odd[0]}, which holds a comma, a colon or a space. Move it.")
        mounts = ",".join(f"{mount.source}:{mount.target}{':ro' * mount.read_only}" for mount in request.mounts)
        flags = [
            f"--container-image={request.image}",
            f"--container-mounts={mounts}",
            f"--container-workdir={request.cwd}",
        ]
        # Enroot passes in no GPU unless these are set, and only NVIDIA's own images set them.
        gpus = (
            {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"} if request.gpus else {}
        )
        return ContainerLaunch(
            [], [*flags, "--no-container-remap-root", "--no-container-entrypoint", *request.args], gpus
        )


def enroot_address(image: str) -> str:
    """Enroot sets a registry off with #, where Docker tells it by a dot or a port."""
    name = image.removeprefix("docker://")
    first, slash, rest = name.partition("/")
    is_registry = slash and "#" not in name and (set(first) & set(".:") or first == "localhost")
    return f"docker://{first}#{rest}" if is_registry else f"docker://{name}"

"""The command that builds a recipe of `containers/`."""

import os
from pathlib import Path

from launcher.errors import RequestError
from launcher.launch.command import Command
from launcher.spec.options.container import ADDRESS
from launcher.spec.options.fields import absolute


def build_command(runtime: str, recipes: Path, image: str, base: str | None, cpu: bool, horovod: bool) -> Command:
    if horovod and not cpu and not base:
        raise RequestError("Horovod for GPUs needs nvcc and NCCL's headers. Give a --base that has them, or --cpu.")
    arguments = {"DEVICE": "cpu" if cpu else "cuda", "HOROVOD": "yes" if horovod else "no"}
    if runtime in ("docker", "podman"):
        arguments |= {"BASE_IMAGE": base.removeprefix("docker://")} if base else {}
        # A cluster's engine often has no bridge network.
        words = ["--network=host", f"--tag={image}", "."]
    else:
        arguments |= _bootstrap(base) if base else {}
        words = [*["--fakeroot"] * (os.getuid() != 0), os.path.abspath(image), "launcher.def"]  # noqa: PTH100
        words = ["--sandbox", *words] if image.endswith("/") else words
    flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    return Command((runtime, "build", *flags, *words), recipes)


def _bootstrap(base: str) -> dict[str, str]:
    if address := ADDRESS.match(base):
        name = base[address.end() :]
        return {"BOOTSTRAP": address[0].rstrip(":/"), "BASE_IMAGE": absolute(name) if "archive" in address[0] else name}
    if Path(base).exists():
        return {"BOOTSTRAP": "localimage", "BASE_IMAGE": str(Path(base).absolute())}
    if base.endswith(".sif") or base.startswith(("/", ".")):
        raise RequestError(f"--base: {base} does not exist. Give a file, a folder, or an image's name.")
    return {"BOOTSTRAP": "docker", "BASE_IMAGE": base}

"""`launcher image build`."""

import shutil
import subprocess
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.commands.init import SHIPPED
from launcher.cli.output.printing import say
from launcher.errors import RequestError
from launcher.launch.containers.image_build import build_command
from launcher.spec.options.container import RUNTIMES

app = typer.Typer(help="Container images for the built-in trainer.", no_args_is_help=True)


class Builder(str, Enum):
    apptainer = "apptainer"
    singularity = "singularity"
    docker = "docker"
    podman = "podman"


@app.command()
def build(
    runtime: Annotated[Builder, typer.Argument(case_sensitive=False, help="What builds it.")] = Builder.apptainer,
    output: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="A .sif file, a sandbox FOLDER/, or a name. Default: launcher.")
    ] = None,
    base: Annotated[str | None, typer.Option(metavar="IMAGE", help="Build on this. Its torch is kept.")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Without CUDA.")] = False,
    horovod: Annotated[bool, typer.Option("--horovod", help="Add Open MPI, mpi4py and Horovod.")] = False,
    recipes: Annotated[
        Path | None, typer.Option(metavar="DIR", exists=True, help="Your edited copy of containers/.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the command.")] = False,
) -> None:
    """Build an image with the trainer's dependencies, and print its name. The code comes from each run's snapshot."""
    image = output or RUNTIMES[runtime.value].default_image
    command = build_command(runtime.value, (recipes or SHIPPED / "containers").resolve(), image, base, cpu, horovod)
    if dry_run:
        print(command)
        return
    if not shutil.which(runtime.value):
        raise RequestError(f"{runtime.value} is not installed. Load its module, or name another: docker or podman.")
    if runtime.value in ("apptainer", "singularity") and Path(image).exists():
        raise RequestError(f"{image} exists, and jobs may be using it. Remove it, or give another --output.")
    if subprocess.run(command.argv, cwd=command.cwd, stdout=2, check=False).returncode:
        say(f"{runtime.value} could not build the image. Its own message is above.")
        raise typer.Exit(1)
    print(image)

"""Running ranks in an image. A new runtime is a file here, and a line in this table."""

from launcher.launch.containers.apptainer import Apptainer
from launcher.launch.containers.engine import Engine
from launcher.launch.containers.pyxis import Pyxis
from launcher.launch.containers.runtime import Runtime

RUNTIMES: dict[str, Runtime] = {
    "apptainer": Apptainer("apptainer"),
    "singularity": Apptainer("singularity"),
    "docker": Engine("docker"),
    "podman": Engine("podman"),
    "pyxis": Pyxis(),
}

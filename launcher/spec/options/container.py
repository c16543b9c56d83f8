"""The options that say what image a job runs in."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from launcher.spec.options.fields import AnyCase, Line, OneOrMany, Section, absolute
from launcher.spec.parse.document import Text

# What `launcher image build` makes, unless it is given another name.
BUILT = {
    "apptainer": "launcher.sif",
    "singularity": "launcher.sif",
    "docker": "launcher:latest",
    "podman": "launcher:latest",
    "pyxis": "launcher.sqsh",
}
ADDRESS = re.compile(r"[\w-]+://|(docker-daemon|docker-archive|oci-archive):")


@dataclass(frozen=True)
class Mount:
    """A folder or file of the host (`source`) that a container sees at the path `target`."""

    source: str
    target: str
    read_only: bool = False


def _parse_mount(given: Any) -> Mount:
    """Read one entry of `container.mounts`, which is `SOURCE[:/TARGET][:ro]` or a mapping of those three fields."""
    if isinstance(given, dict):
        fields = {key.lower(): value for key, value in given.items() if value is not None}
        source, target, mode = fields.pop("source", None), fields.pop("target", None), fields.pop("mode", "rw")
        is_valid = not fields and isinstance(source, str) and str(mode).lower() in ("ro", "rw")
    elif is_valid := isinstance(given, str):
        source, *rest = given.split(":")
        source = Text(source, given.origin) if isinstance(given, Text) else source
        mode = rest.pop() if rest and rest[-1].lower() in ("ro", "rw") else "rw"
        target, is_valid = rest[0] if rest else None, len(rest) <= 1
    if not is_valid or not (target is None or str(target).startswith("/")):
        raise ValueError(
            f"is {given!r}, but must be SOURCE, SOURCE:/TARGET or SOURCE:/TARGET:ro. "
            "For a path with a colon, write {source: PATH, target: /PATH, mode: ro}."
        )
    return Mount(absolute(source), target or absolute(source), mode.lower() == "ro")


def _normalised_mount(given: Any) -> str | dict[str, str]:
    """Return the mount with all three fields: as text, or as a mapping if a colon in a path would split the text."""
    mount = _parse_mount(given)
    fields = {"source": mount.source, "target": mount.target, "mode": "ro" if mount.read_only else "rw"}
    return fields if ":" in mount.source + mount.target else ":".join(fields.values())


def _is_file(image: str, runtime: str) -> bool:
    if runtime == "pyxis":
        return image.startswith(("/", ".", "~")) or image.endswith((".sqsh", ".squashfs"))
    return runtime in ("apptainer", "singularity") and not ADDRESS.match(image)


class Container(Section):
    runtime: Annotated[Literal["apptainer", "singularity", "docker", "podman", "pyxis"], AnyCase] | None = None
    """`apptainer`, `singularity`, `docker`, `podman` or `pyxis`. Default: `apptainer`, if there is an `image`."""
    image: Line | None = None
    """A file, a name that Docker or Podman knows, or `docker://NAME`. Default: what `image build` makes."""
    mounts: Annotated[list[Annotated[str | dict[str, str], BeforeValidator(_normalised_mount)]], OneOrMany] = []
    """`SOURCE`, `SOURCE:/TARGET` or `SOURCE:/TARGET:ro`. Data, code, weights and the run are mounted without asking."""
    args: list[str] = []
    """More flags for the runtime."""

    @property
    def parsed_mounts(self) -> list[Mount]:
        return [_parse_mount(mount) for mount in self.mounts]

    @model_validator(mode="before")
    @classmethod
    def _each_implies_the_other(cls, given: Any) -> Any:
        if not isinstance(given, dict) or (given.get("runtime") is None and given.get("image") is None):
            return given
        runtime = given.get("runtime") or "apptainer"
        kind = str(runtime).lower()
        image: Any = BUILT.get(kind) if given.get("image") is None else given["image"]
        is_file = isinstance(image, str) and image.strip() and _is_file(image, kind)
        return given | {"runtime": runtime, "image": absolute(image) if is_file else image}

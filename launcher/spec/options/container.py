"""The options that say what image a job runs in."""

import re
from typing import Annotated, Any, Literal

from pydantic import model_validator

from launcher.spec.options.fields import AnyCase, Line, OneOrMany, Section, absolute, from_text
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


def _mount(text: str) -> str:
    source, *rest = text.split(":")
    mode = rest.pop().lower() if rest and rest[-1].lower() in ("ro", "rw") else "rw"
    if len(rest) > 1 or (rest and not rest[0].startswith("/")):
        raise ValueError(f"is {text!r}, but must be SOURCE, SOURCE:/TARGET or SOURCE:/TARGET:ro.")
    source = absolute(Text(source, text.origin) if isinstance(text, Text) else source)
    return f"{source}:{rest[0] if rest else source}:{mode}"


def _is_file(image: str, runtime: str) -> bool:
    if runtime == "pyxis":
        return image.startswith(("/", ".", "~")) or image.endswith((".sqsh", ".squashfs"))
    return runtime in ("apptainer", "singularity") and not ADDRESS.match(image)


class Container(Section):
    runtime: Annotated[Literal["apptainer", "singularity", "docker", "podman", "pyxis"], AnyCase] | None = None
    """`apptainer`, `singularity`, `docker`, `podman` or `pyxis`. Default: `apptainer`, if there is an `image`."""
    image: Line | None = None
    """A file, a name that Docker or Podman knows, or `docker://NAME`. Default: what `image build` makes."""
    mounts: Annotated[list[Annotated[str, from_text(_mount)]], OneOrMany] = []
    """`SOURCE`, `SOURCE:/TARGET` or `SOURCE:/TARGET:ro`. Data, code, weights and the run are mounted without asking."""
    args: list[str] = []
    """More flags for the runtime."""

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

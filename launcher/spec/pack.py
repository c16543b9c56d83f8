"""`pack.json`, which describes packed data. docs/speed.md has the format."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from launcher.errors import RequestError

FORMAT = 1
MANIFEST = "pack.json"
UNFINISHED = "unfinished.json"  # the same, for the shards that are done


class Entry(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Encoding(Entry):
    """Of the training images. Validation keeps the original bytes, on which published scores rest."""

    kind: Literal["original", "jpeg", "raw"] = "original"
    short_side: int | None = None
    quality: int | None = None


class Part(Entry):
    file: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    bytes: int
    sha256: str
    samples: int


class Split(Entry):
    classes: list[str]  # the folders that it was made from
    shards: list[Part] = []
    index: Part | None = None


class Pack(Entry):
    format: int = FORMAT
    encoding: Encoding
    listing: str  # a digest of the samples' names, in order
    splits: dict[str, Split]

    @property
    def identity(self) -> str:
        return hashlib.sha256("".join(part.sha256 for part in self.parts(self.splits)).encode()).hexdigest()[:20]

    def parts(self, splits: Iterable[str]) -> list[Part]:
        return [part for name in splits for part in (*self.splits[name].shards, self.splits[name].index) if part]


def is_pack(root: Path) -> bool:
    return (root / MANIFEST).exists() or (root / UNFINISHED).exists()


def read_manifest(file: Path) -> Pack:
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] != FORMAT:
            raise RequestError(f"{file} has format {stored['format']}, but this release reads {FORMAT}. Upgrade it.")
        return Pack.model_validate(stored)
    except (ValidationError, ValueError, KeyError, TypeError, RecursionError):
        raise RequestError(f"{file} is damaged. Copy it again, or pack the data anew.") from None


def open_pack(root: Path, splits: Iterable[str] | None = None) -> Pack:
    """A finished pack that has these splits, in files of the right size."""
    if not (root / MANIFEST).exists():
        if is_pack(root):
            raise RequestError(f"{root} is not fully packed. Repeat its `launcher data pack`, which will continue.")
        raise RequestError(f"{root} is not packed data: it has no {MANIFEST}. `launcher data pack` makes that.")
    pack = read_manifest(root / MANIFEST)
    for name in (splits := list(pack.splits if splits is None else splits)):
        if name not in pack.splits:
            raise RequestError(f"{root} was packed without {name}/. Pack it anew, from a folder with train/ and val/.")
    for part in pack.parts(splits):
        file = root / part.file
        if (size := file.stat().st_size if file.exists() else None) != part.bytes:
            found = "is missing" if size is None else f"has {size} bytes, not {part.bytes}"
            raise RequestError(f"{file} {found}. Copy it again, or pack the data anew.")
    return pack

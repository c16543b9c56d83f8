"""The length of each video. Opening them all is slow, so what was found is kept, by each file's size and time."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.decode import UNREADABLE, why_unreadable
from launcher.data.folder import LabelledFiles
from launcher.runs.files import replace_file
from launcher.tasks.video.decoder import Video, seconds_of

FORMAT = 1
SAVE_EVERY = 20_000  # videos, so that an attempt that is killed has not indexed in vain


class Videos:
    def __init__(self, files: LabelledFiles, seconds: NDArray[np.float64], broken: dict[int, str]) -> None:
        self.name, self.labels, self.seconds, self.broken = files.name, files.labels, seconds, broken

    def video(self, index: int) -> Video:
        if index in self.broken:
            raise ValueError(self.broken[index])
        return self.name(index)


def _entry(asked: tuple[str, Any]) -> list[Any]:
    """The size, the time of the last change, and the seconds or else what is wrong."""
    (file, cached), stamp = asked, [0, 0]
    try:
        about = os.stat(file)  # noqa: PTH116
        stamp = [about.st_size, about.st_mtime_ns]
        # A broken one is tried again: it may have been the disk's fault.
        if isinstance(cached, list) and cached[:-1] == stamp and isinstance(cached[-1], float):
            return cached
        return [*stamp, seconds_of(file)]
    except UNREADABLE as error:
        return [*stamp, why_unreadable(error)]


def indexed(
    files: LabelledFiles,
    folder: Path,
    caches: Path,
    notice: Callable[[str], None],
    parallel_map: Callable[..., Iterable[Any]],
) -> Videos:
    """`parallel_map` is a `map`, which may be interrupted."""
    cache = caches / f"{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]}.json"
    known, entries, opened = _read(cache), dict[str, list[Any]](), 0
    asked = ((files.name(index), known.get(files.relative(index))) for index in range(len(files)))
    try:
        for index, entry in enumerate(parallel_map(_entry, asked)):
            entries[name := files.relative(index)] = entry
            if isinstance(entry[-1], float) and entry != known.get(name) and (opened := opened + 1) % SAVE_EVERY == 0:
                _write(cache, known | entries)
    finally:
        if opened:
            trouble = _write(cache, entries if len(entries) == len(files) else known | entries)
            kept = f" That could not be kept in {caches} ({trouble}). Set video.index_dir." if trouble else ""
            notice(f"Indexed {opened} new or changed of the {len(files)} videos in {folder}.{kept}")
    found = [last for *_, last in entries.values()]
    broken = {index: why for index, why in enumerate(found) if isinstance(why, str)}
    return Videos(files, np.array([0 if isinstance(last, str) else last for last in found], float), broken)


def _read(cache: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):  # it is only a cache
        if (content := json.loads(cache.read_bytes()))["format"] == FORMAT:
            return dict(content["videos"])
    return {}


def _write(cache: Path, entries: dict[str, Any]) -> str | None:
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        replace_file(cache, json.dumps({"format": FORMAT, "videos": entries}).encode())
    except OSError as error:
        return error.strerror
    return None

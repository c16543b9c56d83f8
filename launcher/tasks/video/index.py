"""Finding the duration of every video. Opening them all is slow, so the durations are cached in a JSON file.

The cache maps each video's relative path to an entry: [size in bytes, modification time in nanoseconds, outcome]. The
outcome is the duration in seconds, or a text that says why the video cannot be opened.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.decoder import DECODE_ERRORS, why_unreadable
from launcher.data.folder import LabelledFiles
from launcher.runs.files import replace_file
from launcher.runtime.distributed.parallel_map import ParallelMap
from launcher.tasks.task import Notice
from launcher.tasks.video.decoder import Video, video_duration

CACHE_FORMAT = 1
SAVE_EVERY_VIDEOS = 20_000  # The cache is saved along the way, so that a killed attempt has not indexed in vain.


class IndexedVideos:
    """A `VideoSource` of files on disk. `broken` maps the index of each video that cannot be opened to the reason."""

    def __init__(self, files: LabelledFiles, seconds: NDArray[np.float64], broken: dict[int, str]) -> None:
        self.name, self.labels, self.seconds, self.broken = files.name, files.labels, seconds, broken

    def video(self, index: int) -> Video:
        """Return the path of the video `index`, or raise `ValueError` if indexing could not open the video."""
        if index in self.broken:
            raise ValueError(self.broken[index])
        return self.name(index)


def _current_entry(file_and_cached_entry: tuple[str, Any]) -> list[Any]:
    """Return a video's [size, modification time, duration or error], opening it only if its cached entry is stale."""
    file, cached = file_and_cached_entry
    size_and_time = [0, 0]
    try:
        stat = os.stat(file)  # noqa: PTH116
        size_and_time = [stat.st_size, stat.st_mtime_ns]
        # A video that was broken is opened again, because the fault may have been the disk's.
        if isinstance(cached, list) and cached[:-1] == size_and_time and isinstance(cached[-1], float):
            return cached
        return [*size_and_time, video_duration(file)]
    except DECODE_ERRORS as error:
        return [*size_and_time, why_unreadable(error)]


def index_videos(
    files: LabelledFiles, folder: Path, cache_dir: Path, notice: Notice, parallel_map: ParallelMap
) -> IndexedVideos:
    """Find the durations of `files`, the videos in `folder`, and update the folder's cache file in `cache_dir`.

    `parallel_map` raises if the run must stop. The durations that were found until then are still cached.
    """
    cache_file = cache_dir / f"{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]}.json"
    cached = _read_cache(cache_file)
    entries, opened = dict[str, list[Any]](), 0
    work = ((files.name(index), cached.get(files.relative_path(index))) for index in range(len(files)))
    try:
        for index, entry in enumerate(parallel_map(_current_entry, work)):
            entries[name := files.relative_path(index)] = entry
            if isinstance(entry[-1], float) and entry != cached.get(name):
                opened += 1
                if opened % SAVE_EVERY_VIDEOS == 0:
                    _write_cache(cache_file, cached | entries)
    finally:
        if opened:
            # Only a complete pass may drop the cached entries that it did not meet.
            error = _write_cache(cache_file, entries if len(entries) == len(files) else cached | entries)
            warning = f" The index could not be saved in {cache_dir} ({error}). Set video.index_dir." if error else ""
            notice(f"Indexed {opened} new or changed of the {len(files)} videos in {folder}.{warning}")
    outcomes = [entry[-1] for entry in entries.values()]
    broken = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, str)}
    seconds = np.array([0 if isinstance(outcome, str) else outcome for outcome in outcomes], float)
    return IndexedVideos(files, seconds, broken)


def _read_cache(cache_file: Path) -> dict[str, Any]:
    """Return the cached entries by relative path. A missing or damaged cache, or one of another format, is empty."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (content := json.loads(cache_file.read_bytes()))["format"] == CACHE_FORMAT:
            return dict(content["videos"])
    return {}


def _write_cache(cache_file: Path, entries: dict[str, Any]) -> str | None:
    """Save `entries`. Return None on success, or else the system's error message."""
    try:
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(cache_file, json.dumps({"format": CACHE_FORMAT, "videos": entries}).encode())
    except OSError as error:
        return error.strerror
    return None

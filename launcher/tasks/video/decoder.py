"""Frames by their times, with PyAV. Going by time and not by number makes every frame rate alike, steady or not."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from launcher.errors import RequestError
from launcher.spec.tasks import task_spec

try:
    import av
except ImportError:
    raise RequestError(task_spec("video").missing_extra_message()) from None

Video = str | bytes  # a path, or a file's content
SEEK_BEYOND = 5  # seconds ahead. A seek goes back to a key frame, which can be further away than a shorter gap
SLACK = 1  # seconds that a video may end before its header says
VAGUE = ("asf", "mpeg")  # as in Matroska, their header has no length of the video alone, or only a guess
EARLY = 1e-3  # timestamps are rounded, in some formats to milliseconds


@contextmanager
def _opened(video: Video) -> Iterator[tuple[Any, Any]]:
    try:
        # With the protocol, since a colon in a name would otherwise be read as the end of one.
        source = io.BytesIO(video) if isinstance(video, bytes) else f"file:{video}"
        with av.open(source, "r", metadata_errors="ignore") as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise ValueError("it has no video that can be decoded")
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1  # the loader's workers already use every core
            yield container, stream
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from None


def seconds_of(video: Video) -> float:
    with _opened(video) as (container, stream):
        ticks = stream.duration
        if not ticks or container.format.name in VAGUE:
            ends = (packet.pts + (packet.duration or 1) for packet in container.demux(stream) if packet.pts is not None)
            ticks = max(ends, default=0) - (stream.start_time or 0)
        if ticks <= 0:
            raise ValueError("it has no frames")
        return float(ticks * stream.time_base)


def _decoded(container: Any, stream: Any, wanted: float) -> Iterator[Any]:
    """On the way to the timestamp `wanted`, a frame that is replaced before it is decoded only if others need it."""
    latest = -math.inf
    for packet in container.demux(stream):
        stamp = math.inf if packet.pts is None else packet.pts
        latest = max(latest, stamp) if stamp <= wanted else latest
        stream.codec_context.skip_frame = "NONREF" if stamp < latest else "DEFAULT"
        yield from packet.decode()


def frames_at(video: Video, times: Sequence[float], seconds: float) -> Iterator[Any]:
    """For each of the rising `times`, the frame that is on show. After the end, that is the last."""
    with _opened(video) as (container, stream):
        origin, tick = stream.start_time or 0, float(stream.time_base)

        def when(frame: Any) -> float:
            if frame.pts is None:
                raise ValueError("its frames have no times")
            return (frame.pts - origin) * tick

        def from_before(time: float) -> tuple[Iterator[Any], Any]:
            # Some formats index the times of decoding, or only guess, and so land late.
            for target in (time, time - 1, time - 10, 0):
                if target > 0 or time > 0:
                    container.seek(origin + int(target / tick) if target > 0 else min(origin, 0), stream=stream)
                first = next(frames := _decoded(container, stream, origin + time / tick), None)
                if first is not None and (target <= 0 or when(first) <= time + EARLY):
                    return frames, first
            raise ValueError("it has no frames")

        frames, shown = from_before(times[0])
        coming = next(frames, None)
        for before, time in zip([times[0], *times], times, strict=False):
            if time - before > SEEK_BEYOND:
                frames, shown = from_before(time)
                coming = next(frames, None)
            while coming is not None and when(coming) <= time + EARLY:
                shown, coming = coming, next(frames, None)
            if coming is None and (end := when(shown) + (shown.duration or 0) * tick) < min(time, seconds) - SLACK:
                raise ValueError(f"it ends after {end:.1f} of its {seconds:.1f} s")
            yield shown

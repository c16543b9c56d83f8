"""Synthetic videos for `data.root: generated`: horizontal stripes that fall, rise or stand still."""

import io

import numpy as np

from launcher.tasks.video.decoder import Video, av

SPEED_BY_CLASS = {"falling": -0.6, "rising": 0.6, "still": 0}  # The shift of the stripes, in radians a frame.
SPLIT_SIZES = {"train": 60, "val": 12}
FRAMES, FRAME_RATE, HEIGHT, WIDTH = 24, 15, 48, 64


class GeneratedVideos:
    """A `VideoSource` that encodes each video as an MP4 in memory when the video is asked for."""

    def __init__(self, split: str) -> None:
        self._split = split
        self.labels = np.arange(SPLIT_SIZES[split], dtype=np.int32) % len(SPEED_BY_CLASS)
        self.seconds = np.full(SPLIT_SIZES[split], FRAMES / FRAME_RATE)

    def name(self, index: int) -> str:
        return f"generated {self._split} video {index}"

    def video(self, index: int) -> Video:
        """Return the content of an MP4 file, which depends only on the split and `index`."""
        rng = np.random.default_rng([list(SPLIT_SIZES).index(self._split), index])
        row_phases = np.arange(HEIGHT)[:, None, None] * rng.uniform(0.3, 0.5) + rng.uniform(0, 7)
        background = rng.uniform(90, 160, (1, WIDTH, 3))
        speed = list(SPEED_BY_CLASS.values())[self.labels[index]]
        with av.open(content := io.BytesIO(), "w", format="mp4") as container:
            stream = container.add_stream("mpeg4", FRAME_RATE)
            stream.width, stream.height, stream.codec_context.thread_count = WIDTH, HEIGHT, 1
            for frame_number in range(FRAMES):
                pixels = (background + 70 * np.sin(row_phases + speed * frame_number)).astype(np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
        return content.getvalue()

"""Made-up videos, for rehearsals: stripes that rise, fall or stand still."""

import io

import numpy as np

from launcher.tasks.video.decoder import Video, av

SPEEDS = {"falling": -0.6, "rising": 0.6, "still": 0}
SIZES = {"train": 60, "val": 12}
FRAMES, RATE, HEIGHT, WIDTH = 24, 15, 48, 64


class GeneratedVideos:
    def __init__(self, split: str) -> None:
        self._split = split
        self.labels = np.arange(SIZES[split], dtype=np.int32) % len(SPEEDS)
        self.seconds = np.full(SIZES[split], FRAMES / RATE)

    def name(self, index: int) -> str:
        return f"generated {self._split} video {index}"

    def video(self, index: int) -> Video:
        random = np.random.default_rng([list(SIZES).index(self._split), index])
        rows = np.arange(HEIGHT)[:, None, None] * random.uniform(0.3, 0.5) + random.uniform(0, 7)
        still, speed = random.uniform(90, 160, (1, WIDTH, 3)), list(SPEEDS.values())[self.labels[index]]
        with av.open(content := io.BytesIO(), "w", format="mp4") as container:
            stream = container.add_stream("mpeg4", RATE)
            stream.width, stream.height, stream.codec_context.thread_count = WIDTH, HEIGHT, 1
            for number in range(FRAMES):
                pixels = (still + 70 * np.sin(rows + speed * number)).astype(np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
        return content.getvalue()

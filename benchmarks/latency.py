"""`latency.py SIDE MODEL.pt2...`: exported image models on one CPU thread. They take turns, so noise hits all alike."""

import statistics
import sys
import time

import torch

TURNS_OF_BATCH, WARM_UP = {1: 200, 32: 25}, 2


@torch.no_grad()
def main(side: int, files: list[str]) -> None:
    torch.set_num_threads(1)
    models = {file: torch.export.load(file).module() for file in files}
    for batch, turns in TURNS_OF_BATCH.items():
        images = torch.randn(batch, 3, side, side)
        seconds: dict[str, list[float]] = {file: [] for file in files}
        for _ in range(turns):
            for file, model in models.items():
                began = time.perf_counter()
                model(images)
                seconds[file].append(time.perf_counter() - began)
        for file, times in seconds.items():
            print(f"{1000 * statistics.median(times[WARM_UP:]) / batch:7.1f} ms an image, of {batch:2}  {file}")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

"""`latency.py SIDE MODEL.pt2...`: exported image models on one CPU thread. They take turns, so noise hits all alike."""

import statistics
import sys

import torch

from launcher.compress.costs import median_latency_ms

BATCHES, TURNS = (1, 32), 5


def main(side: int, files: list[str]) -> None:
    models, example = [torch.export.load(file).module() for file in files], torch.empty(1, 3, side, side)
    for batch in BATCHES:
        turns = [[median_latency_ms(model, example, batch) for model in models] for _ in range(TURNS)]
        for file, *times in zip(files, *turns, strict=True):
            print(f"{statistics.median(times) / batch:7.1f} ms an image, of {batch:2}  {file}")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

"""Small data sets on disk, in each task's layout."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from launcher import load_job
from launcher.data.loader import load_batches
from launcher.data.sampler import TrainSampler, validation_requests
from launcher.tasks.prediction_writer import PredictionWriter
from launcher.tasks.task import task_class

STEP = 6  # A frame's grey value is its number times this step.


def write_video(path, frames=40, rate=10, times=None, codec="libx264", size=(48, 32), **options):
    """Write a video of grey frames. For a variable frame rate, `times` gives each frame's time in milliseconds."""
    import av

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream(codec, rate, options={"g": "7", "crf": "5"} | options)
        stream.width, stream.height, stream.bit_rate, stream.codec_context.thread_count = *size, 10**6, 1
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        for number in range(len(times) if times else frames):
            frame = av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), STEP * number % 256, np.uint8), "rgb24")
            frame.pts = times[number] if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path)


def write_coco(root, boxes, name="train2017", size=(96, 64), categories=((3, "cat"), (17, "dog"), (90, "emu"))):
    """Write a COCO data set of white boxes on black, and return its annotation file.

    `boxes` has a list for each image, of (category id, bbox) or (category id, bbox, crowd).
    """
    root = Path(root)
    (root / name).mkdir(parents=True, exist_ok=True)
    content = {"categories": [{"id": i, "name": n} for i, n in categories], "images": [], "annotations": []}
    for number, image_boxes in enumerate(boxes):
        pixels = np.zeros((*size[::-1], 3), np.uint8)
        content["images"].append({"id": 70 - number, "file_name": f"{number}.png", "width": size[0], "height": size[1]})
        for category, (left, top, width, height), *crowd in image_boxes:
            pixels[top : top + height, left : left + width] = 255
            entry = {"image_id": 70 - number, "category_id": category, "bbox": [left, top, width, height]}
            content["annotations"].append(entry | {"id": len(content["annotations"]), "iscrowd": len(crowd)})
        Image.fromarray(pixels).save(root / name / f"{number}.png")
    (file := root / f"annotations/instances_{name}.json").parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))
    return file


def write_masks(folder, masks):
    """Write the masks, and for each an image whose red channel is the mask's label times 20."""
    for kind in ("images", "masks"):
        Path(folder, kind).mkdir(parents=True, exist_ok=True)
    for number, mask in enumerate(masks):
        Image.fromarray(mask).save(f"{folder}/masks/{number}.png")
        Image.fromarray(np.dstack([mask * 20, mask * 0, mask * 0])).save(f"{folder}/images/{number}.png")


class Prepared:
    """A task and its data, in the test's own process."""

    def __init__(self, *overrides, splits=("train", "val")):
        import torch

        Path("task.yaml").write_text("name: task\n")
        self.job, self.notices, self.device = load_job("task.yaml", overrides), [], torch.device("cpu")
        kind = task_class(self.job.task)
        self.facts, self.sources = kind.scan_data(self.job, splits, None, self.notices.append, map)
        self.task = kind(self.job, self.facts, self.device)
        self.datasets = {split: self.task.dataset(split, source) for split, source in self.sources.items()}

    def batches(self, split="train", size=None, steps=1, workers=0):
        """Yield each batch's tensors, with the files that could not be read."""
        dataset, side = self.datasets[split], self.job.data.image_size
        size = size or dataset.max_val_batch or len(dataset)
        batch_requests = validation_requests(
            len(dataset), self.job.data.max_val_samples, size, side, 0, 1, dataset.views
        )
        if split == "train":
            batch_requests = TrainSampler(len(dataset), size, None, [side], 0, 0, 1).batch_requests(range(steps))
        for tensors, unreadable in load_batches(
            dataset, batch_requests, size * dataset.views * side**2 * 3, workers, self.device
        ):
            yield {name: tensor.clone() for name, tensor in tensors.items()}, unreadable

    def scores(self, model_for, prediction_writer=None):
        """Return the validation scores of the models that `model_for(batch)` gives, which may use the labels."""
        from learning import backend_on

        evaluator = self.task.evaluator(self.datasets["val"], prediction_writer or PredictionWriter())
        for batch, _ in self.batches("val"):
            evaluator.update(model_for(batch), batch)
        with backend_on("cpu") as backend:
            return evaluator.result(backend)

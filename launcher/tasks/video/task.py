"""Video classification: image classification, with clips for images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from launcher.data.folder import list_classes
from launcher.data.loader import Dataset
from launcher.errors import RequestError
from launcher.runtime.distributed.parallel_map import ParallelMap
from launcher.spec.job import Job
from launcher.spec.options.training import GENERATED
from launcher.spec.tasks.video import index_folder
from launcher.tasks.classification.accuracy import Accuracy
from launcher.tasks.classification.task import Classification, classes_of
from launcher.tasks.prediction_writer import PredictionWriter
from launcher.tasks.task import DataFacts, Notice, ScanResult
from launcher.tasks.video.dataset import TrainingClips, ValidationClips
from launcher.tasks.video.generated_videos import SPEEDS, GeneratedVideos
from launcher.tasks.video.index import Videos, indexed


class VideoClassification(Classification):
    family = "video model"
    reads_packs = False

    @staticmethod
    def scan_data(
        job: Job, splits: tuple[str, ...], known: DataFacts | None, notice: Notice, parallel_map: ParallelMap
    ) -> ScanResult:
        if job.data.root == GENERATED:
            notice("The data is generated: videos of stripes.")
            return {"classes": list(SPEEDS)}, {split: GeneratedVideos(split) for split in splits}
        (classes, listed_in), sources = classes_of(job.data, known), {}
        for split in splits:
            folder = Path(str(job.data.root), split)
            files = list_classes(folder, classes, listed_in, notice, "video")
            sources[split] = indexed(files, folder, index_folder(job), notice, parallel_map)
        _name_the_odd(list(sources.values()), job, notice)
        return {"classes": classes}, sources

    def dataset(self, split: str, source: Any) -> Dataset:
        if split == "val":
            return ValidationClips(source, self._job.task_options, self._job.data)
        clips = TrainingClips(source, self._job.task_options, self._job.data)
        clips.augment = self._augmentation()
        return clips

    def example_input(self) -> torch.Tensor:
        return torch.zeros(2, 3, self._job.task_options.frames, self._job.data.image_size, self._job.data.image_size)

    def evaluator(self, dataset: Any, prediction_writer: PredictionWriter) -> Accuracy:
        return replace(super().evaluator(dataset, prediction_writer), view_name="clip")


def _name_the_odd(splits: list[Videos], job: Job, notice: Notice) -> None:
    broken = [f"{videos.name(index)} ({why})" for videos in splits for index, why in videos.broken.items()]
    if len(broken) > job.data.max_unreadable or any(len(videos.broken) == len(videos.labels) for videos in splits):
        print(*broken, sep="\n")
        raise RequestError(
            f"{len(broken)} videos cannot be opened, such as {broken[0]}. Rank 0's log lists them all. "
            f"Repair or remove them, or raise data.max_unreadable from {job.data.max_unreadable}."
        )
    needed = (job.task_options.frames - 1) / job.task_options.frame_rate
    if short := [v.name(int(index)) for v in splits for index in ((v.seconds > 0) & (v.seconds < needed)).nonzero()[0]]:
        notice(f"{len(short)} video(s) are shorter than a clip, and repeat their last frame, such as {short[0]}.")

"""What validating and submitting a job must know about a task that the user wrote (`package.module:name`)."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from launcher.spec.options.fields import Conflict
from launcher.spec.tasks.task_spec import CLASS_LABEL_KEYS, IMAGE_CLASSIFICATION_KEYS, TaskSpec

if TYPE_CHECKING:
    from launcher.spec.job import Job


class OwnTaskSpec(TaskSpec):
    implementation = "launcher.tasks.own.task:OwnTask"
    unused_keys = (
        *IMAGE_CLASSIFICATION_KEYS,
        *CLASS_LABEL_KEYS,
        *("augment.erasing", "model.dropout", "model.new_head", "augment.color_jitter", "augment.hue_jitter"),
        *("augment.lighting", "data.grow_from", "data.train_sizes", "train.label_smoothing"),
    )
    is_built_in = False
    root_holds = "the data"

    def defaults(self) -> dict[str, dict[str, Any]]:
        return {"model": {"name": self.name}, "train": {"draw": 4}}

    def conflicts(self, job: "Job") -> Iterator[Conflict]:
        if job.model.name != job.task:
            yield "model.name", "would do nothing, since your task builds its model. Pass a name in task_args."
        if job.model.args:
            yield "model.args", "would do nothing, since your task builds its model. Move them to task_args."

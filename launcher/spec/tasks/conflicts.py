"""Options that the job's task could not honour."""

from collections.abc import Iterator

from launcher.errors import suggest
from launcher.spec.job import TASK_SECTIONS, Job
from launcher.spec.options.training import STRIDE
from launcher.spec.tasks.sections import BUILT_IN, YOLOS

OF_IMAGES = ("data.ten_crop", "data.decode", "data.stage")
OF_LABELS = ("augment.policy", "augment.mixup", "augment.cutmix")
UNUSED = {
    "classification": (),
    "video": OF_IMAGES,
    "detection": (*OF_IMAGES, *OF_LABELS, "augment.erasing", "data.val_resize", "model.dropout"),
    "segmentation": (*OF_IMAGES, *OF_LABELS, "augment.erasing", "model.dropout"),
}
UNUSED_BY_OWN = (
    *UNUSED["segmentation"],
    *("augment.color_jitter", "augment.hue_jitter", "augment.lighting", "data.grow_from", "data.train_sizes"),
    *("model.new_head", "train.label_smoothing"),
)


def task_conflicts(job: Job) -> Iterator[tuple[str, str]]:
    for dotted in UNUSED.get(job.task, UNUSED_BY_OWN):
        section, name = dotted.split(".")
        options = getattr(job, section)
        if getattr(options, name) != type(options).model_fields[name].default:
            yield dotted, f"would do nothing for task: {job.task}. Remove it, or write null."
    for name in TASK_SECTIONS:
        if name != job.task and getattr(job, name).model_dump() != Job.model_fields[name].default.model_dump():
            yield name, f"is for task: {name}, but the task is {job.task}. Change that, or write {name}: null."
    if job.task not in BUILT_IN and job.model.name != job.task:
        yield "model.name", "would do nothing, since your task builds its model. Pass a name in task_args."
    if job.task not in BUILT_IN and job.model.args:
        yield "model.args", "would do nothing, since your task builds its model. Move them to task_args."
    if job.task_args and job.task in BUILT_IN:
        own = f"Those of {job.task} go under {job.task}:." if job.task in TASK_SECTIONS else "Remove them."
        yield "task_args", f"are for a task of your own. {own}"
    if job.task in ("classification", "video") and job.data.short_side < job.data.image_size:
        yield "data.val_resize", f"is smaller than the crop of {job.data.image_size}. Raise it, or write null."
    if job.task == "detection":
        yield from _of_detection(job)


def _of_detection(job: Job) -> Iterator[tuple[str, str]]:
    if ":" not in job.model.name and job.model.name.lower() not in YOLOS:
        yield "model.name", f"is no detector. {suggest(job.model.name, YOLOS)} model.args.body names one of timm's."
    for name in ("image_size", "train_size", "grow_from", "train_sizes"):
        sides = getattr(job.data, name) or []
        if any(side % STRIDE for side in (sides if isinstance(sides, list) else [sides])):
            yield f"data.{name}", f"must be a multiple of {STRIDE}, a YOLO's coarsest stride. Take one like 416."

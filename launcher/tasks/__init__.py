"""What can be learned. A new task is a module here, and a line in this table."""

import importlib

from launcher.tasks.task import Task

# By name, because what one task imports need not be installed.
TASKS = {
    "classification": "classification.task:Classification",
    "video": "video.task:VideoClassification",
    "detection": "detection.task:Detection",
    "segmentation": "segmentation.task:Segmentation",
}


def task_named(name: str) -> type[Task]:
    module, _, attribute = TASKS.get(name, "own.task:OwnTask").partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)

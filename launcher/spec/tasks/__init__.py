"""What can be known about each task without importing torch. A new task is a file here and a line in `TASKS`."""

import re
from pkgutil import resolve_name
from typing import Annotated, Any

from launcher.errors import suggest
from launcher.spec.options.fields import from_text
from launcher.spec.tasks.own import OwnTaskSpec
from launcher.spec.tasks.task_spec import TaskSpec

TASKS = {
    "classification": "launcher.spec.tasks.classification:ClassificationSpec",
    "video": "launcher.spec.tasks.video:VideoSpec",
    "detection": "launcher.spec.tasks.detection:DetectionSpec",
    "segmentation": "launcher.spec.tasks.segmentation:SegmentationSpec",
}
OWN_TASK_NAME = re.compile(r"\w+(\.\w+)*:\w+")


def task_spec(name: str) -> TaskSpec:
    """Return the description of the built-in task `name`, or of the user's own task if there is no such built-in."""
    return resolve_name(TASKS[name])(name) if name in TASKS else OwnTaskSpec(name)


def with_task_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Return the unvalidated job `given`, with its task's defaults filled in for the options that it leaves out."""
    task = str(given.get("task"))
    if not (OWN_TASK_NAME.fullmatch(task) or (task := task.lower()) in TASKS):
        return given
    for section, defaults in task_spec(task).defaults().items():
        if isinstance(options := given.get(section) or {}, dict):
            missing = {name: value for name, value in defaults.items() if options.get(name) is None}
            given = given | {section: options | missing}
    return given


def _parse_task_name(text: str) -> str:
    if text.lower() in TASKS:
        return text.lower()
    if not OWN_TASK_NAME.fullmatch(text):
        raise ValueError(f"is {text!r}. {suggest(text, TASKS)} A task of your own is written package.module:name.")
    return text


TaskName = Annotated[str, from_text(_parse_task_name)]
# The class of each task's own section of the job file, by the name of the task, which is also the section's key.
TASK_SECTIONS = {name: options for name in TASKS if (options := task_spec(name).options)}

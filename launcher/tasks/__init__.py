"""What can be learned. A new task is a file here, and a line in this table."""

from launcher.tasks.classification import Classification
from launcher.tasks.task import Task

TASKS: dict[str, type[Task]] = {"classification": Classification}

"""A job: everything that one run needs to know."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import create_model, model_validator

from launcher.spec.options.compression import Compress
from launcher.spec.options.container import Container
from launcher.spec.options.fields import AnyCase, Arguments, Line, Location, NullsCleared, OneOrMany, Section
from launcher.spec.options.optimizer import Optimizer, Schedule
from launcher.spec.options.placement import Launch, Resources, Slurm
from launcher.spec.options.training import Augment, Checkpoint, Data, Model, Train
from launcher.spec.tasks import TASK_SECTIONS, TaskName, TaskSpec, task_spec, with_task_defaults

TRAINER_KEYS = (
    *("backend", "task", "task_args", "data", "augment", "model", "train", "optimizer", "schedule", "checkpoint"),
    *("compress", *TASK_SECTIONS),
)


class GeneralOptions(Section):
    """The keys of a job file, other than the sections that belong to one task."""

    name: Line
    """Names the run's folder and the Slurm job. Default: the job file's name."""
    runs_dir: Location
    """Where run directories are made. Default: `runs` in the working directory."""
    copy_to: Location | None = None
    """When the run completes, copy its directory into this folder, such as from scratch space to a safe one."""
    workdir: Location
    """Your code's folder. Default: the job file's, if the code that it names is there; else the working directory."""
    env: Annotated[dict[str, str], NullsCleared] = {}
    """Environment variables for every rank."""
    pass_env: Annotated[list[str], OneOrMany] = []
    """Names of variables, such as tokens, that must reach every rank. Their values are never written anywhere."""
    modules: Annotated[list[Line], OneOrMany] = []
    """For `module load`, before `setup`."""
    setup: Annotated[list[str], OneOrMany] = []
    """Shell lines, run once per allocation in a login bash. Ranks inherit what they export. Never expanded."""
    command: list[str] | None = None
    """Your own program, run once per rank in place of the trainer: a list, or a string split as a shell would."""
    params: Arguments = {}
    """Values of your own, to use elsewhere as `${params.NAME}` and to override as `params.NAME=VALUE`."""
    backend: Annotated[Literal["ddp", "horovod"], AnyCase] = "ddp"
    """How ranks share gradients."""
    task: TaskName = "classification"
    """`classification`, `video`, `detection`, `segmentation`, or [your own](own-task.md): `package.module:name`."""
    task_args: Arguments = {}
    """Keyword arguments for your own task."""

    resources: Resources = Resources.model_construct()
    slurm: Slurm = Slurm.model_construct()
    launch: Launch = Launch.model_construct()
    container: Container = Container.model_construct()
    data: Data = Data.model_construct()
    augment: Augment = Augment.model_construct()
    model: Model = Model.model_construct()
    train: Train = Train.model_construct()
    optimizer: Optimizer = Optimizer.model_construct()
    schedule: Schedule = Schedule.model_construct()
    checkpoint: Checkpoint = Checkpoint.model_construct()
    compress: Compress = Compress.model_construct()


if TYPE_CHECKING:

    class TaskSections(Section):
        """A section for each task that has options of its own, such as `video`."""

else:
    _sections = {name: (options, options.model_construct()) for name, options in TASK_SECTIONS.items()}
    TaskSections = create_model("TaskSections", __base__=Section, **_sections)


class Job(TaskSections, GeneralOptions):
    """A validated job. Its attributes are the keys of the job file; `load_job` makes one."""

    @model_validator(mode="before")
    @classmethod
    def _apply_task_defaults(cls, given: Any) -> Any:
        return with_task_defaults(given) if isinstance(given, dict) else given

    @property
    def own_modules(self) -> list[str]:
        """Those of the user's that the trainer imports."""
        named = (name for name in (self.task, self.model.name) if ":" in name and not name.startswith("timm/"))
        return list(dict.fromkeys(name.partition(":")[0] for name in named))

    @property
    def task_spec(self) -> TaskSpec:
        return task_spec(self.task)

    @property
    def task_options(self) -> Any:
        """The section that has the name of the job's task, such as `job.video`."""
        return getattr(self, self.task)

    @property
    def resumable(self) -> bool:
        return self.command is None or self.launch.resumable

    @property
    def setup_lines(self) -> list[str]:
        return [*(shlex.join(["module", "load", *name.split()]) for name in self.modules), *self.setup]

    def changed(self, **changes: Any) -> "Job":
        """Return a validated copy with other values, such as `job.changed(name="a", train={"epochs": 2})`."""
        from launcher.spec.changes import resolve  # that module imports this one

        return resolve(self, changes)

    def with_changes_from(self, other: "Job") -> "Job":
        """Equal to `other`, but an option counts as given only if it was given here or differs."""
        changes: dict[str, Any] = {}
        for key, value in other:
            if value != (current := getattr(self, key)):
                differing = isinstance(value, Section) and {k: v for k, v in value if v != getattr(current, k)}
                if differing != {}:
                    changes[key] = differing or value
        return self.changed(**changes)

    def flat(self) -> dict[str, Any]:
        """Every option by its dotted name."""
        options: dict[str, Any] = {}
        for key, value in self.model_dump().items():
            is_section = isinstance(getattr(self, key), Section)
            options |= {f"{key}.{name}": item for name, item in value.items()} if is_section else {key: value}
        return options

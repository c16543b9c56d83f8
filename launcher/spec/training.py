"""The options of the built-in trainer."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from launcher.spec.fields import (
    AnyCase,
    Arguments,
    AutoOrCount,
    Compiling,
    Count,
    Line,
    Location,
    OneOrMany,
    Rate,
    Seconds,
    Section,
    Whole,
    word_or_path,
)

GENERATED = "generated"
PRETRAINED = "pretrained"


class Data(Section):
    root: Annotated[str, word_or_path(GENERATED)] | None = None
    """A folder with `train/` and `val/`, each a folder per class; one made by `data pack`; or `generated`."""
    stage: Annotated[str, word_or_path("auto")] | None = None
    """Copy packed data to this folder on each node first. `auto` is `$SLURM_TMPDIR`, else `$TMPDIR`, else `/tmp`."""
    classes: Location | None = None
    """A file of class folder names, one a line, in label order. Default: the sorted folders of `train/`."""
    image_size: Count = 224
    """The side of the square that the model sees."""
    train_size: Count | None = None
    """The side in training, where that differs. Default: `image_size`."""
    grow_from: Count | None = None
    """Progressive resizing: training starts at this side, and grows to `train_size` by 32 pixels at a time."""
    grow_between: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=2, max_length=2)] = [0.5, 0.8]
    """When it grows first and last, as fractions of `train.epochs`."""
    val_resize: Count | None = None
    """Validation scales the short side to this, then crops the centre. Default: `image_size / 0.875`."""
    mean: Annotated[list[float], Field(min_length=3, max_length=3)] = [0.485, 0.456, 0.406]
    """Subtracted from red, green and blue, which run from 0 to 1."""
    std: Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=3, max_length=3)] = [0.229, 0.224, 0.225]
    """What they are then divided by."""
    workers: Annotated[Literal["auto"] | int, AutoOrCount] = "auto"
    """Loader processes for each rank. `auto` follows the CPUs that the rank has."""
    decode: Annotated[Literal["cpu", "gpu"], AnyCase] = "cpu"
    """Where training JPEGs are decoded. `gpu` is for nodes with too few CPUs to feed theirs."""
    max_unreadable: Whole = 100
    """The run fails once more files than this have been unreadable."""
    max_val_samples: Count | None = None
    """Validate on an evenly spaced subset of this size. Default: on everything."""
    node_local: bool = False
    """`root` exists only on the compute nodes, so `submit` does not look for it."""

    @property
    def short_side(self) -> int:
        return self.val_resize or int(self.image_size / 0.875)

    @property
    def full_train_size(self) -> int:
        return self.train_size or self.image_size

    def stage_folder(self, env: Mapping[str, str]) -> str | None:
        """On the node that has `env`. The supervisor's choice wins, being the one that a container has mounted."""
        if self.stage != "auto":
            return self.stage
        return next(filter(None, map(env.get, ("LAUNCHER_STAGE", "SLURM_TMPDIR", "TMPDIR"))), "/tmp")


class Model(Section):
    name: Line = "resnet50"
    """torchvision's name, `timm/NAME`, or `package.module:factory`, which is called with `num_classes` and `args`."""
    args: Arguments = {}
    """Keyword arguments for the model."""
    weights: Annotated[str, word_or_path(PRETRAINED)] | None = None
    """Start from `pretrained`, a run's folder (its `best`), a checkpoint or a `.safetensors` file. Weights only."""

    @model_validator(mode="before")
    @classmethod
    def _as_published(cls, given: Any) -> Any:
        """torchvision builds these two differently when it loads their weights. A checkpoint must remember how."""
        if not isinstance(given, dict) or str(given.get("weights")).lower() != PRETRAINED:
            return given
        published = {"inception_v3": {}, "googlenet": {"aux_logits": False}}.get(str(given.get("name")).lower())
        if published is None or not isinstance(args := given.get("args") or {}, dict):
            return given
        return given | {"args": {"transform_input": True, "init_weights": False} | published | args}


class Train(Section):
    epochs: Count = 90
    """Passes over the training set. The schedule spans them."""
    max_steps: Count | None = None
    """End early, with a validation and a checkpoint. The schedule is not shortened."""
    batch_size: Count = 256
    """Samples in one optimizer step, over all ranks."""
    micro_batch_size: Count | None = None
    """The most samples in one forward pass; a rank with more accumulates. Default: its whole share."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16", "fp16-master"], AnyCase] = "auto"
    """`auto` is the fastest that the hardware does natively."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the sample order, the augmentation and dropout."""
    compile: Annotated[Literal["auto", "cuda-graphs"] | bool, Compiling] = "auto"
    """`torch.compile`, or its `cuda-graphs` mode. `auto` compiles a built-in model on GPUs, from 5,000 steps."""
    profile: bool = False
    """Record a `torch.profiler` trace of three steps on rank 0, in each attempt."""
    channels_last: bool = True
    """Keep images and filters channels-last, which is faster. Turn it off for a model that calls `view` on them."""
    gradient_compression: Annotated[Literal["none", "fp16"], AnyCase] = "none"
    """`fp16` halves what the ranks send each other, and rounds the gradients."""
    log_every: Count = 50
    """Steps between lines of metrics. The first step and the end of each epoch also have one."""


class Optimizer(Section):
    name: Annotated[Literal["sgd", "nesterov", "adamw"], AnyCase] = "sgd"
    """`nesterov` is SGD with Nesterov momentum."""
    lr: Rate = 0.1
    """The peak learning rate, for the global batch. With `adamw` the default is 0.001."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or AdamW's first beta."""
    weight_decay: Rate = 1e-4
    """Applied to every parameter."""

    @model_validator(mode="before")
    @classmethod
    def _rate_for_adamw(cls, given: Any) -> Any:
        if isinstance(given, dict) and str(given.get("name")).lower() == "adamw" and given.get("lr") is None:
            return given | {"lr": 1e-3}
        return given


class Schedule(Section):
    name: Annotated[Literal["cosine", "multistep"], AnyCase] = "cosine"
    """`cosine` falls to zero over the steps after the warm-up."""
    warmup_epochs: Rate = 0
    """The rate rises linearly to its peak over these, step by step."""
    milestones: Annotated[list[Rate], OneOrMany] = [30, 60]
    """The epochs at which `multistep` multiplies the rate by `gamma`."""
    gamma: Rate = 0.1
    """That factor."""


class Checkpoint(Section):
    every: Seconds | None = 900
    """Save when this long has passed since the last checkpoint. A new best score and the end always save."""
    every_steps: Count | None = None
    """Also save at each multiple of this many steps."""
    keep: Count = 3
    """How many of the newest to keep. `best` is never dropped."""
    keep_every: Seconds | None = None
    """Also keep, for good, the first checkpoint of each period of this length, such as `6h`."""
    key_file: Location | None = None
    """Encrypt the tensors with AES-GCM, with the secret in this file."""
    key_variable: Line | None = None
    """Or with the secret in the environment variable of this name."""

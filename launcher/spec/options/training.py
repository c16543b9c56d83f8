"""The options of the built-in trainer."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from launcher.errors import RequestError
from launcher.spec.options.fields import (
    AllOrCount,
    AnyCase,
    Arguments,
    AutoOrCount,
    Chance,
    Compiling,
    Count,
    Line,
    Location,
    Patterns,
    Positive,
    Rate,
    Seconds,
    Section,
    Whole,
    from_text,
    word_or_path,
)

GENERATED = "generated"
PRETRAINED = "pretrained"
STRIDE = 32  # of a network's coarsest map, and so between the sizes that training takes
APEX_LEVELS = {"o0": "fp32", "o1": "fp16", "o2": "fp16-master", "o3": "fp16-pure"}
Initialisation = Literal[
    "default", "kaiming-normal", "kaiming-uniform", "xavier-normal", "xavier-uniform", "orthogonal", "truncated-normal"
]


class Data(Section):
    root: Annotated[str, word_or_path(GENERATED)] | None = None
    """A folder laid out [as the task needs](tasks.md), one made by `data pack`, or `generated`."""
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
    train_sizes: Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None
    """Multi-scale training: the least and the greatest side. All ranks draw one together, in strides of 32."""
    resize_every: Count = 10
    """Steps between those draws."""
    val_resize: Count | None = None
    """Validation scales the short side to this, then crops the centre. Default: `image_size / 0.875`."""
    ten_crop: bool = False
    """Validate on the corners, the centre and their mirror images, and average the probabilities."""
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


class Augment(Section):
    policy: Annotated[Literal["none", "rand", "auto", "trivial"], AnyCase] = "none"
    """torchvision's RandAugment, AutoAugment for ImageNet, or TrivialAugmentWide."""
    operations: Count = 2
    """How many RandAugment applies to an image."""
    magnitude: Annotated[int, Field(ge=0, le=30)] = 9
    """Their strength, from 0 to 30."""
    color_jitter: Rate = 0
    """Brightness, contrast and saturation each change by up to this fraction, such as 0.4."""
    hue_jitter: Annotated[float, Field(ge=0, le=0.5)] = 0
    """The hue turns by up to this fraction of a circle."""
    lighting: Rate = 0
    """The deviation of AlexNet's noise along ImageNet's principal colours, such as 0.1."""
    erasing: Annotated[float, Field(ge=0, le=1)] = 0
    """The chance that a random rectangle is filled with `data.mean`."""
    repeats: Count = 1
    """A batch holds each image this often, augmented differently. An epoch keeps its number of steps."""
    mixup: Rate = 0
    """Mixup's alpha, such as 0.2."""
    cutmix: Rate = 0
    """CutMix's alpha, such as 1. With both, each step takes one of them at random."""
    mix_off_epochs: Rate = 0
    """The last epochs, in which neither is used."""

    @property
    def changes_pixels(self) -> bool:
        return self.policy != "none" or any((self.color_jitter, self.hue_jitter, self.lighting, self.erasing))


class Model(Section):
    name: Line = "resnet50"
    """torchvision's name, `timm/NAME`, a YOLO, or `package.module:factory`, called with `num_classes` and `args`."""
    args: Arguments = {}
    """Keyword arguments for the model."""
    weights: Annotated[str, word_or_path(PRETRAINED)] | None = None
    """Start from `pretrained`, a run's folder (its `best`), a checkpoint, or a safetensors, torch or HDF5 file."""
    strip_prefix: Line | None = None
    """Take only those of the `weights` whose names start with this, and remove it. `module.` needs no mention."""
    new_head: bool = False
    """Leave out the classifier's `weights` even if they fit. One of another size always starts afresh."""
    partial: bool = False
    """Load the `weights` that fit and report the rest, where a mismatch would be an error."""
    init: Annotated[Initialisation, AnyCase] = "default"
    """Of convolutions and linear layers. `default` is the model's own."""
    zero_last_gamma: bool = False
    """Each residual block starts as the identity."""
    dropout: Chance = 0
    """Before the classifier."""
    drop_block: Chance = 0
    """DropBlock's rate at the end of training. It rises linearly from 0."""
    drop_block_size: Count = 7
    """The side of a dropped block."""
    drop_block_in: Patterns = ["layer3", "layer4"]
    """DropBlock follows the batch norms that these [patterns](recipes.md#patterns) name."""
    sync_batch_norm: bool = False
    """Batch norm takes its statistics from all ranks' micro-batches."""
    inplace_abn: bool = False
    """Each batch norm that feeds a ReLU becomes one layer with a leaky ReLU, which needs less memory."""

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
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16", "fp16-master", "fp16-pure"],
        from_text(lambda text: APEX_LEVELS.get(text.lower(), text.lower())),
    ] = "auto"
    """`auto` is the fastest that the hardware does natively. apex's `O0` to `O3` name fp32 and the three of fp16."""
    loss_scale: Annotated[
        Positive | None, BeforeValidator(lambda text: None if str(text).lower() == "dynamic" else text)
    ] = None
    """A static scale for `fp16` and `fp16-master`, such as 1024. Default: `dynamic`."""
    label_smoothing: Chance = 0
    """The part of each label that is spread over all classes, in training."""
    ema: Chance = 0
    """The decay of a moving average of the weights, such as 0.9998. It is what is validated and exported."""
    ema_every: Count = 1
    """Steps between its updates."""
    validate_every: Count = 1
    """Epochs between validations. The end always has one."""
    draw: Annotated[Literal["all"] | int, AllOrCount] = 0
    """How many predictions a validation draws in the run's `predictions/`. For tasks but classification, 4."""
    histograms: bool = False
    """Give TensorBoard a histogram of each parameter at each validation."""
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


MIN_SECRET_BYTES, MAX_SECRET_BYTES = 16, 4096


def read_secret(options: Checkpoint) -> bytes | None:
    if options.key_file:
        where = f"checkpoint.key_file: {options.key_file}"
        try:
            with Path(options.key_file).open("rb") as file:
                secret = file.read(MAX_SECRET_BYTES + 1)
        except OSError as error:
            raise RequestError(f"{where}: {error.strerror}. Make one with `openssl rand -hex 32`.") from None
    elif options.key_variable:
        where = "checkpoint.key_variable: the variable that it names"  # not shown: it may be the key by mistake
        secret = os.fsencode(os.environ.get(options.key_variable, ""))
    else:
        return None
    secret = secret.removeprefix(b"\xef\xbb\xbf").strip()
    if not MIN_SECRET_BYTES <= len(secret) <= MAX_SECRET_BYTES:
        raise RequestError(
            f"{where} must hold {MIN_SECRET_BYTES} to {MAX_SECRET_BYTES} bytes, as `openssl rand -hex 32` prints."
        )
    return secret

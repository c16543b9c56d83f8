"""The options that make a trained model smaller."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from launcher.spec.options.fields import AnyCase, Count, Section, none_for

NEEDS_TORCHAO = (
    'compress.method: qat needs torchao, from the extra `int8`. In the project\'s folder: pip install ".[int8]".'
)
KeptFraction = Annotated[float, Field(gt=0, lt=1)]


class Compress(Section):
    """The `compress` section: pruning, or quantization to int8."""

    method: Annotated[Literal["csgd", "aofp", "magnitude", "qat"], AnyCase] | None = None
    """How to [make a trained model smaller](compression.md): `csgd`, `aofp` or `magnitude` prunes and then fine-tunes,
    and `qat` trains for int8. Default: no compression."""
    keep_flops: KeptFraction | None = None
    """The fraction of the model's FLOPs that pruning keeps, such as 0.65."""
    keep_width: KeptFraction | None = None
    """The fraction of each layer's channels that `csgd` or `magnitude` keeps. Give this or `keep_flops`, not both."""
    residuals: bool = True
    """Whether to also prune the channels that several layers share, as in a residual sum. In a short run, pruning them
    costs more accuracy."""
    epochs: PositiveFloat | None = None
    """How many of `train.epochs` `csgd` uses for pruning, or `aofp` may use. The remaining epochs fine-tune the pruned
    model. Default: two thirds of `train.epochs`."""
    strength: Annotated[PositiveFloat | None, none_for("auto")] = None
    """How strongly Centripetal SGD (`csgd`) pulls each filter towards the mean of the filters that it will be merged
    with. Default: `auto`, the smallest strength that merges those filters within `compress.epochs`."""
    tolerance: PositiveFloat = 1e-3
    """The limit on the relative distance within `csgd`'s clusters, and on the change in any output of the model, when
    the duplicate filters are removed. Above the limit, the run saves and fails."""
    threshold: PositiveFloat = 0.01
    """`aofp` masks filters whose removal does less damage than this. Damage is the relative squared change in the next
    layers' outputs."""
    interval: Count = 1000
    """The number of steps over which `aofp` measures damage before each decision about which filters to mask."""
    delay: NonNegativeInt = 500
    """The number of training steps before `aofp` starts its search."""
    force: bool = False
    """Whether to compress even without trained weights, with `csgd` clusters that have not merged, or when `aofp` has
    not reached `keep_flops`."""

    @property
    def prunes(self) -> bool:
        return self.method not in (None, "qat")

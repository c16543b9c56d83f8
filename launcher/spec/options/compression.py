"""The options that make a trained model smaller."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from launcher.spec.options.fields import AnyCase, Count, Positive, Section, Whole

NEEDS_TORCHAO = (
    'compress.method: qat needs torchao, from the extra `int8`. In the project\'s folder: pip install ".[int8]".'
)
Kept = Annotated[float, Field(gt=0, lt=1)]


def _none_for_auto(text: Any) -> Any:
    return None if str(text).lower() == "auto" else text


class Compress(Section):
    method: Annotated[Literal["csgd", "aofp", "magnitude", "qat"], AnyCase] | None = None
    """[`csgd`, `aofp` or `magnitude`](compression.md) prunes, and then fine-tunes. `qat` trains for int8."""
    keep_flops: Kept | None = None
    """The part of the model's FLOPs that pruning leaves, such as 0.65."""
    keep_width: Kept | None = None
    """Or, but for `aofp`, the part of each layer's channels."""
    residuals: bool = True
    """Also prune the channels that several layers share, as in a residual sum. In a short run, that costs more."""
    epochs: Positive | None = None
    """How many of `train.epochs` `csgd` takes, and `aofp` may take. The rest fine-tunes. Default: two thirds."""
    strength: Annotated[Positive | None, BeforeValidator(_none_for_auto)] = None
    """The pull ε of `csgd`. Default: `auto`, the weakest that merges the clusters in time."""
    tolerance: Positive = 1e-3
    """`csgd` trims only if its clusters are this close to merged, and no output would change by more."""
    threshold: Positive = 0.01
    """`aofp` masks filters that do less damage than this."""
    interval: Count = 1000
    """Steps for which it measures before each decision."""
    delay: Whole = 500
    """Steps before it starts."""
    force: bool = False
    """Go on without trained weights, with clusters that have not merged, or short of `keep_flops`."""

    @property
    def prunes(self) -> bool:
        return self.method not in (None, "qat")

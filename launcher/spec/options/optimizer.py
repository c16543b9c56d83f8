"""The options that say how the weights change."""

from typing import Annotated, Any, Literal

from pydantic import model_validator

from launcher.spec.options.fields import (
    AnyCase,
    Chance,
    Count,
    NullsCleared,
    OneOrMany,
    Patterns,
    Positive,
    Rate,
    Section,
    word_or_path,
)

NONZERO = "nonzero"
ADAPTIVE = ("adamw", "lamb", "apex-adamw", "apex-lamb")
Optimizers = Literal["sgd", "nesterov", "adamw", "lars", "lamb", "apex-sgd", "apex-adamw", "apex-lamb"]
Schedules = Literal[
    "cosine", "multistep", "constant", "step", "exponential", "linear", "polynomial", "two-cosines", "skipping-cosine"
]


def needs_apex(name: str) -> str:
    return (
        f"optimizer.name: {name} needs a GPU and NVIDIA's apex with its CUDA extensions, as in NVIDIA's PyTorch image "
        f"(PyPI's `apex` is another project). Use that, or {name.removeprefix('apex-')}, which computes the same."
    )


class Optimizer(Section):
    name: Annotated[Optimizers, AnyCase] = "sgd"
    """`nesterov` is SGD with Nesterov momentum. The last three are the fused ones of NVIDIA's apex."""
    lr: Rate = 0.1
    """The peak learning rate, for the global batch. With AdamW and LAMB the default is 0.001."""
    lr_batch: Count | None = None
    """The batch that `lr` is meant for, such as 256: it is scaled by `train.batch_size` over this."""
    momentum: Chance = 0.9
    """Or the first beta of AdamW and LAMB."""
    beta2: Chance = 0.999
    """Their second."""
    eps: Positive | None = None
    """Their epsilon. Default: 1e-8 for AdamW, 1e-6 for LAMB."""
    trust: Positive = 0.001
    """LARS's coefficient."""
    weight_decay: Rate = 1e-4
    """Applied to every parameter but those of `no_decay`."""
    no_decay: Patterns = []
    """[Patterns](recipes.md#patterns) of parameters, such as `[norms, biases]`. LARS and LAMB do not adapt these."""
    multipliers: Annotated[dict[str, Rate], NullsCleared] = {}
    """A factor on the rate by pattern, such as `{fc: 10}`."""
    freeze: Patterns = []
    """Parameters that are not trained. A frozen batch norm also keeps its statistics."""
    l1: Annotated[dict[str, Rate], NullsCleared] = {}
    """The strength of an L1 penalty by pattern, such as `{"*.bn?.weight": 1e-4}`."""
    masks: Annotated[dict[str, Annotated[str, word_or_path(NONZERO)]], NullsCleared] = {}
    """By pattern: a file of tensors that multiply their namesakes' gradients, or `nonzero` to keep zeros at zero."""
    clip_norm: Positive | None = None
    """The largest norm of all the gradients together."""
    clip_value: Positive | None = None
    """The largest size of any one."""

    @model_validator(mode="before")
    @classmethod
    def _rate_for_adamw(cls, given: Any) -> Any:
        if isinstance(given, dict) and str(given.get("name")).lower() in ADAPTIVE and given.get("lr") is None:
            return given | {"lr": 1e-3}
        return given

    def peak_rate(self, batch_size: int) -> float:
        return self.lr * (batch_size / self.lr_batch if self.lr_batch else 1)

    @property
    def mask_files(self) -> list[str]:
        return [source for source in self.masks.values() if source != NONZERO]


class Schedule(Section):
    name: Annotated[Schedules, AnyCase] = "cosine"
    """See [their formulas](recipes.md#schedules)."""
    per: Annotated[Literal["step", "epoch"], AnyCase] = "step"
    """How often the rate changes after the warm-up."""
    warmup_epochs: Rate = 0
    """The rate rises linearly to its peak over these, step by step."""
    warmup_from: Chance = 0
    """Where it rises from, as a fraction of the peak."""
    final: Chance = 0
    """What it falls towards, as a fraction of the peak."""
    milestones: Annotated[list[Rate], OneOrMany] = [30, 60]
    """The epochs at which `multistep` multiplies the rate by `gamma`."""
    period: Positive | None = None
    """The epochs in which `step` (default 30) and `exponential` (default 1) do so once."""
    gamma: Rate = 0.1
    """That factor."""
    power: Positive = 2
    """Of `polynomial`."""

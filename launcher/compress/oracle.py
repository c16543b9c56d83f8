"""Approximated Oracle Filter Pruning (Ding et al. 2019): a binary search for the filters that are missed least."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from launcher.compress.channels import Reader
from launcher.compress.pruner import Pruner, PruningContext
from launcher.compress.trim import GONE, input_targets, keeping
from launcher.errors import RequestError


class Oracle(Pruner):
    """A masked filter's inputs to the next layers are held at zero, so a checkpoint computes what was validated.

    Each state tensor has the channels of all groups, one after the other.
    """

    def __init__(self, setting: PruningContext) -> None:
        super().__init__(setting)
        self._sizes, device = [group.size for group in self._groups], next(setting.model.parameters()).device
        self._kept = torch.ones(sum(self._sizes), dtype=torch.bool)
        self._searched = torch.ones(sum(self._sizes), dtype=torch.bool, device=device)
        self._tally = torch.zeros(2, sum(self._sizes), dtype=torch.float64, device=device)  # damage, and times dropped
        self._of_step = torch.zeros_like(self._tally)
        self._measuring: list[bool] = []  # by group, and only within a step
        self._dropped: dict[int, torch.Tensor] = {}
        setting.model.register_forward_pre_hook(lambda *_: self._dropped.clear())
        for number, group in enumerate(self._groups):
            for reader in group.readers:
                setting.model.get_submodule(reader.layer).register_forward_hook(
                    partial(self._side_path, number, reader)
                )
        self._note_masks()

    def start(self) -> str | None:
        options, steps = self._options, self._setting.last_step
        if options.delay + 2 * options.interval > steps and not options.force:
            raise RequestError(
                f"compress: the search has {steps} steps, of which it would wait {options.delay}, and then decide "
                f"every {options.interval}. Lower compress.delay and compress.interval, or train for longer."
            )
        return None

    def _age(self, number: int, step: int) -> int:
        """The groups start one after another, so that they do not all change at once."""
        return step - self._options.delay - number * self._options.interval // len(self._groups)

    def before_step(self, step: int) -> None:
        self._measuring = [self._age(number, step) >= 0 for number in range(len(self._groups))]

    @torch.no_grad()
    def _side_path(self, number: int, reader: Reader, layer: nn.Module, given: Any, output: torch.Tensor) -> None:
        if not (self._measuring and self._measuring[number]):
            return
        inputs, searched = given[0], self._searched.split(self._sizes)[number]
        if number not in self._dropped:  # each sample drops another half, which tells more than one half for all
            self._dropped[number] = searched & (torch.rand(len(inputs), len(searched), device=inputs.device) < 0.5)
        dropped = self._dropped[number]
        columns = dropped.repeat_interleave(reader.repeat, 1)
        columns = functional.pad(columns, (reader.offset, inputs.shape[1] - reader.offset - columns.shape[1]))
        side = layer.forward(inputs * ~columns.view(*columns.shape, *[1] * (inputs.dim() - 2)))
        whole, damaged = self._normalised(reader.layer, output.float(), side.float())
        damage = (whole - damaged).square().flatten(1).sum(1) / whole.square().flatten(1).sum(1).clamp(min=1e-12)
        tally = self._of_step.split(self._sizes, 1)[number]
        tally += torch.stack([(damage.nan_to_num(1, 1)[:, None] * dropped).sum(0), dropped.sum(0)])

    def _normalised(self, layer: str, *both: torch.Tensor) -> Sequence[torch.Tensor]:
        """By the first one's statistics. The running ones differ between ranks, and a checkpoint has only rank 0's."""
        if (name := self._setting.channels.norm_after.get(layer)) is None:
            return both
        norm: Any = self._setting.model.get_submodule(name)
        variance, mean = torch.var_mean(both[0], [0, *range(2, both[0].dim())], correction=0)
        scale, shift = norm.weight.float(), norm.bias.float()
        return [functional.batch_norm(maps, mean, variance, scale, shift, eps=norm.eps) for maps in both]

    def after_update(self, step: int) -> None:
        # At every step, because a checkpoint holds only what rank 0 knows.
        self._tally += self._setting.backend.sum(self._of_step)
        self._of_step.zero_()
        self._measuring = []
        for number in range(len(self._groups)):
            if (age := self._age(number, step + 1)) > 0 and age % self._options.interval == 0 and not self._reached:
                self._decide(number)
        with torch.no_grad():
            for weight, mask in self._masks:
                weight.mul_(mask)

    def _decide(self, number: int) -> None:
        """Alike in each block of the group."""
        blocks, tally = self._groups[number].blocks, self._tally.split(self._sizes, 1)[number]
        kept, searched = (mask.split(self._sizes)[number].view(blocks, -1) for mask in (self._kept, self._searched))
        scores = (tally[0] / tally[1]).nan_to_num(1e30).view(blocks, -1).where(searched, torch.inf).cpu()
        tally.zero_()
        if not (count := int(searched[0].sum()) // 2):
            return
        scores, half = (part[:, :count] for part in scores.sort(dim=1, stable=True))
        if scores.max() < self._options.threshold:
            for column in half.T:
                kept.scatter_(1, column[:, None], False)
                if self._flops_left() <= (self._options.keep_flops or 0):
                    break
            self._note_masks()
            searched.copy_(kept)
        else:
            searched.copy_(torch.zeros_like(kept).scatter_(1, half, True) if count > 1 else kept)

    def _flops_left(self) -> float:
        return self._setting.channels.flops_left([int(kept.sum()) for kept in self._kept.split(self._sizes)])

    def _note_masks(self) -> None:
        self._reached = self._flops_left() <= (self._options.keep_flops or 0)
        self._masks: list[tuple[torch.Tensor, torch.Tensor]] = []
        weights = dict(self._setting.model.named_parameters())
        for name, merge_targets in input_targets(weights, self._groups, self.merge_targets()).items():
            if (merge_targets == GONE).any():
                weight = weights[name]
                mask = (merge_targets != GONE).repeat_interleave(len(weight) // len(merge_targets), 0).to(weight.device)
                copies: Sequence[torch.Tensor] = list({weight, self._setting.parameters.get(name, weight)})
                self._masks += [(copy, mask.view(*mask.shape, *[1] * (weight.dim() - 2))) for copy in copies]

    def figures(self) -> dict[str, float]:
        return {"flops_left": self._flops_left()}

    def is_over(self, steps_done: int) -> bool:
        return self._reached or steps_done >= self._setting.last_step

    def merge_targets(self) -> list[torch.Tensor]:
        return [keeping(kept) for kept in self._kept.split(self._sizes)]

    def objection(self, change: float) -> str | None:
        if self._reached:
            return None
        return (
            f"The search has left {self._flops_left():.1%} of the FLOPs, not {self._options.keep_flops:.1%}. Resume "
            "with more compress.epochs and train.epochs, and a higher compress.threshold; or with compress.force."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self._kept, "searched": self._searched, "tally": self._tally}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
        self._note_masks()

"""Approximated Oracle Filter Pruning (Ding et al. 2019): a binary search for the filters that matter least."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from launcher.compress.channels import Consumer
from launcher.compress.pruner import Pruner, PruningContext
from launcher.compress.trim import DROPPED, input_targets, targets_from_mask
from launcher.errors import RequestError


class OraclePruner(Pruner):
    """Measures the damage of dropping random filters while the model trains, and masks the least damaging ones.

    Masking holds the next layers' weights for a filter at zero, so a checkpoint computes what was validated. Each state
    tensor has the channels of all groups, one group after the other.
    """

    def __init__(self, context: PruningContext) -> None:
        super().__init__(context)
        self._sizes = [group.size for group in self._groups]
        device = next(context.model.parameters()).device
        self._kept = torch.ones(sum(self._sizes), dtype=torch.bool)
        self._search_set = torch.ones(sum(self._sizes), dtype=torch.bool, device=device)
        # Row 0 sums the damage credited to each channel, and row 1 counts how often the channel was dropped.
        self._tally = torch.zeros(2, sum(self._sizes), dtype=torch.float64, device=device)
        self._step_tally = torch.zeros_like(self._tally)  # This rank's additions to the tally in this step.
        self._measuring: list[bool] = []  # One flag for each group during a training step, and empty between steps.
        self._dropped: dict[int, torch.Tensor] = {}  # By group, the channels that each sample drops in this pass.
        context.model.register_forward_pre_hook(lambda *_: self._dropped.clear())
        for index, group in enumerate(self._groups):
            for consumer in group.consumers:
                layer = context.model.get_submodule(consumer.layer)
                layer.register_forward_hook(partial(self._measure_damage, index, consumer))
        self._rebuild_masks()

    def start(self) -> str | None:
        """Raise RequestError if pruning has too few steps for the search to make two decisions."""
        options, steps = self._options, self._context.last_step
        if options.delay + 2 * options.interval > steps and not options.force:
            raise RequestError(
                f"compress: the aofp search has {steps} steps, but would wait {options.delay} and then decide only "
                f"every {options.interval}. Lower compress.delay and compress.interval, or train for longer."
            )
        return None

    def _steps_searched(self, index: int, step: int) -> int:
        """Return for how many steps group `index` has been searched at `step`, which is negative before it starts.

        The groups start one after another, so that they do not all change at once.
        """
        return step - self._options.delay - index * self._options.interval // len(self._groups)

    def before_step(self, step: int) -> None:
        self._measuring = [self._steps_searched(index, step) >= 0 for index in range(len(self._groups))]

    @torch.no_grad()
    def _measure_damage(self, index: int, consumer: Consumer, layer: nn.Module, args: Any, output: Any) -> None:
        """Run `layer` again without a random half of group `index`'s search set, and credit that half with the damage.

        This is a forward hook. The damage is the squared change of the layer's output, over the squared output.
        """
        if not (self._measuring and self._measuring[index]):
            return
        inputs, search_set = args[0], self._search_set.split(self._sizes)[index]
        if index not in self._dropped:
            # Each sample drops a different half, which tells more than one half for the whole batch would.
            self._dropped[index] = search_set & (torch.rand(len(inputs), len(search_set), device=inputs.device) < 0.5)
        dropped = self._dropped[index]
        columns = dropped.repeat_interleave(consumer.repeat, 1)
        columns = functional.pad(columns, (consumer.offset, inputs.shape[1] - consumer.offset - columns.shape[1]))
        ablated = layer.forward(inputs * ~columns.view(*columns.shape, *[1] * (inputs.dim() - 2)))
        intact, ablated = self._apply_batch_norm(consumer.layer, output.float(), ablated.float())
        damage = (intact - ablated).square().flatten(1).sum(1) / intact.square().flatten(1).sum(1).clamp(min=1e-12)
        tally = self._step_tally.split(self._sizes, 1)[index]
        tally += torch.stack([(damage.nan_to_num(1, 1)[:, None] * dropped).sum(0), dropped.sum(0)])

    def _apply_batch_norm(self, layer: str, intact: torch.Tensor, ablated: torch.Tensor) -> Sequence[torch.Tensor]:
        """Return both outputs of `layer` after its batch norm, if it has one, using the batch statistics of `intact`.

        The running statistics would not do: they differ between ranks, and a checkpoint has only rank 0's.
        """
        if (name := self._context.channels.norm_after.get(layer)) is None:
            return intact, ablated
        norm: Any = self._context.model.get_submodule(name)
        variance, mean = torch.var_mean(intact, [0, *range(2, intact.dim())], correction=0)
        scale, shift = norm.weight.float(), norm.bias.float()
        return [functional.batch_norm(maps, mean, variance, scale, shift, eps=norm.eps) for maps in (intact, ablated)]

    def after_update(self, step: int) -> None:
        """Add up the ranks' measurements, advance the searches that are due, and zero the masked weights again."""
        # The ranks' tallies are summed at every step, because a checkpoint holds only what rank 0 knows.
        self._tally += self._context.backend.sum(self._step_tally)
        self._step_tally.zero_()
        self._measuring = []
        for index in range(len(self._groups)):
            steps = self._steps_searched(index, step + 1)
            if steps > 0 and steps % self._options.interval == 0 and not self._target_reached:
                self._advance_search(index)
        with torch.no_grad():
            for weight, mask in self._masks:
                weight.mul_(mask)

    def _advance_search(self, index: int) -> None:
        """Take one step of the binary search in group `index`, on the least damaging half of its search set.

        If that half's damage is under the threshold, mask it and restart with all remaining filters. Otherwise it
        becomes the search set, or the search restarts if it is one filter. Every block of the group loses as many.
        """
        blocks, tally = self._groups[index].blocks, self._tally.split(self._sizes, 1)[index]
        kept, search_set = (mask.split(self._sizes)[index].view(blocks, -1) for mask in (self._kept, self._search_set))
        damage = (tally[0] / tally[1]).nan_to_num(1e30).view(blocks, -1).where(search_set, torch.inf).cpu()
        tally.zero_()
        if not (count := int(search_set[0].sum()) // 2):
            return
        damage, half = (part[:, :count] for part in damage.sort(dim=1, stable=True))
        if damage.max() < self._options.threshold:
            for channels in half.T:
                kept.scatter_(1, channels[:, None], False)
                if self._flops_left() <= (self._options.keep_flops or 0):
                    break
            self._rebuild_masks()
            search_set.copy_(kept)
        else:
            search_set.copy_(torch.zeros_like(kept).scatter_(1, half, True) if count > 1 else kept)

    def _flops_left(self) -> float:
        """Return the fraction of the model's FLOPs that would remain without the masked filters."""
        return self._context.channels.flops_left([int(kept.sum()) for kept in self._kept.split(self._sizes)])

    def _rebuild_masks(self) -> None:
        """Derive from the kept channels the masks for the next layers' weights, and whether `keep_flops` is met."""
        self._target_reached = self._flops_left() <= (self._options.keep_flops or 0)
        self._masks: list[tuple[torch.Tensor, torch.Tensor]] = []
        weights = dict(self._context.model.named_parameters())
        for name, targets in input_targets(weights, self._groups, self.merge_targets()).items():
            if (targets == DROPPED).any():
                weight = weights[name]
                mask = (targets != DROPPED).repeat_interleave(len(weight) // len(targets), 0).to(weight.device)
                # The optimizer may update a separate fp32 copy of the weight, which must be masked too.
                copies: Sequence[torch.Tensor] = list({weight, self._context.parameters.get(name, weight)})
                self._masks += [(copy, mask.view(*mask.shape, *[1] * (weight.dim() - 2))) for copy in copies]

    def metrics(self) -> dict[str, float]:
        return {"flops_left": self._flops_left()}

    def is_over(self, steps_done: int) -> bool:
        return self._target_reached or steps_done >= self._context.last_step

    def merge_targets(self) -> list[torch.Tensor]:
        return [targets_from_mask(kept) for kept in self._kept.split(self._sizes)]

    def reason_not_to_trim(self, output_change: float) -> str | None:
        """Return why not to trim, if the search has not reached `compress.keep_flops`."""
        if self._target_reached:
            return None
        return (
            f"The search has left {self._flops_left():.1%} of the FLOPs, not {self._options.keep_flops:.1%}. Resume "
            "with more compress.epochs and train.epochs, and a higher compress.threshold; or with compress.force."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self._kept, "searched": self._search_set, "tally": self._tally}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
        self._rebuild_masks()

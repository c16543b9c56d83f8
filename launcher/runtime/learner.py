"""One optimizer step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from launcher.runtime.distributed.backend import Backend
from launcher.runtime.hooks.hook import Hook
from launcher.runtime.precision import Precision
from launcher.runtime.stopwatch import Stopwatch

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Learner:
    model: nn.Module  # as the backend wrapped it
    loss: Callable[[nn.Module, Batch], torch.Tensor]  # the mean over the batch that it is given
    shares: list[float]  # of the global batch, for each of this rank's forward passes
    optimizer: torch.optim.Optimizer
    precision: Precision
    backend: Backend
    hooks: list[Hook]
    watch: Stopwatch

    def rehearse(self, batch: Batch) -> None:
        """A pass that leaves no trace.

        DDP regroups its gradients after its first backward pass, which changes the order of a sum over three or more
        ranks. Without this, the first step after a resume would be rounded differently from an unbroken run's.
        """
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        with self.backend.gradient_sync(last=True):
            with self.precision.autocast():
                loss = self.loss(self.model, batch)
            loss.backward()
        self.backend.finish_gradients()
        self.backend.zero_gradients()
        for buffer, before in buffers:
            buffer.copy_(before)

    def learn(self, step: int, batches: Iterator[Batch]) -> torch.Tensor:
        """Returns this rank's term of the global batch's mean loss, still on the device."""
        for hook in self.hooks:
            hook.before_step(step)
        terms = []
        for number, share in enumerate(self.shares, 1):
            self.watch.lap("compute")
            batch = next(batches)
            self.watch.lap("data")
            with self.backend.gradient_sync(last=number == len(self.shares)):
                with self.precision.autocast():
                    term = self.loss(self.model, batch).float() * share
                # The backend takes the mean over the ranks, where the terms need a sum.
                self.precision.backward(term * self.backend.world.size)
            terms.append(term.detach())
        self.backend.finish_gradients()
        self.watch.lap_since_gradients("communication")
        self.precision.unscale(self.optimizer)
        for hook in self.hooks:
            hook.before_update(step)
        self.precision.update(self.optimizer)
        self.backend.zero_gradients()
        for hook in self.hooks:
            hook.after_update(step)
        self.watch.lap("compute")
        return torch.stack(terms).sum()

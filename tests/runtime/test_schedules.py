import pytest
import torch
from torch.optim import lr_scheduler

from launcher.runtime.schedules import rate_factor
from launcher.spec.training import Schedule


def torchs(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def test_multistep_is_torchs():
    ours = [rate_factor(Schedule(name="multistep", milestones=[3, 6]), step, 7, 9) for step in range(63)]
    assert ours == pytest.approx(torchs(lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [21, 42]), 63))


def test_cosine_is_torchs_after_a_linear_warm_up():
    ours = [rate_factor(Schedule(warmup_epochs=0.5), step, 8, 5) for step in range(40)]
    cosine = torchs(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 36), 36)
    assert ours == pytest.approx([0.25, 0.5, 0.75, 1, *cosine])

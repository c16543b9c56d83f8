import pytest
import torch
from torch.optim import lr_scheduler

from launcher.runtime.hooks.schedules import rate_factor
from launcher.spec.options.optimizer import Schedule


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


@pytest.mark.parametrize(
    ("options", "make"),
    [
        ({"name": "constant"}, lambda o: lr_scheduler.ConstantLR(o, 1)),
        ({"name": "step", "period": 2, "gamma": 0.5}, lambda o: lr_scheduler.StepLR(o, 2, 0.5)),
        ({"name": "exponential", "gamma": 0.9}, lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        ({"name": "linear", "final": 0.1}, lambda o: lr_scheduler.LinearLR(o, 1, 0.1, 9)),
        ({"name": "polynomial", "power": 0.9}, lambda o: lr_scheduler.PolynomialLR(o, 9, 0.9)),
        ({"name": "cosine", "final": 0.2}, lambda o: lr_scheduler.CosineAnnealingLR(o, 9, 0.2)),
    ],
)
def test_by_the_epoch_each_schedule_is_torchs(options, make):
    ours = [rate_factor(Schedule(**options, per="epoch"), step, 7, 9) for step in range(63)]
    assert ours == pytest.approx([rate for rate in torchs(make, 9) for _ in range(7)])


def test_the_yolo_schedules_are_made_of_torchs_cosines():
    def cosine(epochs):
        return torchs(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, epochs), epochs)

    def ours(name):
        return [rate_factor(Schedule(name=name), epoch, 1, 300) for epoch in range(300)]

    assert ours("two-cosines") == pytest.approx(cosine(300)[:200] + [cosine(300)[200] * rate for rate in cosine(100)])
    kept = [rate for epoch, rate in enumerate(cosine(360)) if epoch not in range(60, 180, 2)]
    assert ours("skipping-cosine") == pytest.approx(kept)

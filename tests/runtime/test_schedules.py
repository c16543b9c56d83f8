import pytest
import torch
from torch.optim import lr_scheduler

from launcher.runtime.hooks.schedules import rate_factor
from launcher.spec.options.optimizer import Schedule


def torch_rates(make_scheduler, steps):
    """Return the learning rate at each step under a torch scheduler, starting from a rate of 1."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, rates = make_scheduler(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def test_multistep_matches_torch():
    ours = [rate_factor(Schedule(name="multistep", milestones=[3, 6]), step, 7, 9) for step in range(63)]
    assert ours == pytest.approx(torch_rates(lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [21, 42]), 63))


def test_cosine_matches_torch_after_a_linear_warm_up():
    ours = [rate_factor(Schedule(warmup_epochs=0.5), step, 8, 5) for step in range(40)]
    cosine = torch_rates(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 36), 36)
    assert ours == pytest.approx([0.25, 0.5, 0.75, 1, *cosine])


@pytest.mark.parametrize(
    ("options", "make_scheduler"),
    [
        ({"name": "constant"}, lambda o: lr_scheduler.ConstantLR(o, 1)),
        ({"name": "step", "period": 2, "gamma": 0.5}, lambda o: lr_scheduler.StepLR(o, 2, 0.5)),
        ({"name": "exponential", "gamma": 0.9}, lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        ({"name": "linear", "final": 0.1}, lambda o: lr_scheduler.LinearLR(o, 1, 0.1, 9)),
        ({"name": "polynomial", "power": 0.9}, lambda o: lr_scheduler.PolynomialLR(o, 9, 0.9)),
        ({"name": "cosine", "final": 0.2}, lambda o: lr_scheduler.CosineAnnealingLR(o, 9, 0.2)),
    ],
)
def test_each_per_epoch_schedule_matches_torch(options, make_scheduler):
    ours = [rate_factor(Schedule(**options, per="epoch"), step, 7, 9) for step in range(63)]
    assert ours == pytest.approx([rate for rate in torch_rates(make_scheduler, 9) for _ in range(7)])


def test_the_yolo_schedules_are_made_of_torchs_cosines():
    def cosine(epochs):
        return torch_rates(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, epochs), epochs)

    def ours(name):
        return [rate_factor(Schedule(name=name), epoch, 1, 300) for epoch in range(300)]

    assert ours("two-cosines") == pytest.approx(cosine(300)[:200] + [cosine(300)[200] * rate for rate in cosine(100)])
    kept = [rate for epoch, rate in enumerate(cosine(360)) if epoch not in range(60, 180, 2)]
    assert ours("skipping-cosine") == pytest.approx(kept)

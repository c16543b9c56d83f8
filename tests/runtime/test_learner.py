from pathlib import Path

import pytest
import torch
from driving import largest_difference
from learning import backend_on, batches, learn, learner_for, loss, new_model, plainly_trained
from timm.utils import ModelEmaV2
from torch.optim import SGD, AdamW

from launcher.errors import UnrecoverableError
from launcher.runtime.checkpoint.format import Checkpoint, DamagedCheckpoint, read_checkpoint, write_checkpoint
from launcher.runtime.hooks.gradients import Clipping, L1Penalty, Masks
from launcher.runtime.hooks.hook import Hook
from launcher.runtime.hooks.moving_average import MovingAverage
from launcher.runtime.optimizers import build_optimizer
from launcher.runtime.precision import Precision
from launcher.spec.options.optimizer import Optimizer


@pytest.fixture(scope="module")
def backend():
    with backend_on("cpu") as backend:
        yield backend


@pytest.mark.parametrize(
    ("name", "reference"),
    {
        "sgd": lambda weights: SGD(weights, 0.1, 0.9, weight_decay=1e-4),
        "nesterov": lambda weights: SGD(weights, 0.1, 0.9, weight_decay=1e-4, nesterov=True),
        "adamw": lambda weights: AdamW(weights, 1e-3, weight_decay=1e-4),
    }.items(),
)
def test_each_optimizer_gives_the_weights_of_a_textbook_loop(name, reference, backend):
    learner, parts = learner_for(backend, name=name)
    learn(learner, batches())
    ours, expected = parts["model"].state_dict(), plainly_trained(reference)
    # The gradient of a bias before batch norm is only rounding error, which Adam scales up to full steps.
    for weights in (ours, expected):
        del weights["0.bias"], weights["1.running_mean"]
    assert largest_difference(ours, expected) < 1e-5


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 2e-3), ("fp16-master", 2e-3), ("fp16-pure", 1e-2)]
)
def test_each_precision_follows_fp32(precision, tolerance, backend):
    learner, parts = learner_for(backend, precision)
    learn(learner, batches())
    exact = plainly_trained(lambda weights: SGD(weights, 0.1, 0.9, weight_decay=1e-4))
    assert 1e-6 < largest_difference(parts["model"].state_dict(), exact) < tolerance


def test_fp16_master_has_half_weights_full_batch_norm_and_keeps_tiny_updates(backend):
    learner, parts = learner_for(backend, "fp16-master", lr=1e-6)
    conv, norm, *_ = learner.model.module
    assert (conv.weight.dtype, norm.weight.dtype, norm.running_var.dtype) == (torch.half, torch.float, torch.float)
    learn(learner, batches())
    assert 0 < (parts["model"].state_dict()["0.weight"] - new_model()[0].weight).abs().max() < 1e-5


@pytest.mark.parametrize("precision", ["fp16", "fp16-master"])
def test_an_overflow_skips_its_step_and_halves_the_scale(precision, backend):
    learner, parts = learner_for(backend, precision)
    parts["precision"].load_state_dict(parts["precision"].state_dict() | {"scale": 2.0**40})
    learn(learner, batches()[:1])
    assert torch.equal(parts["model"].state_dict()["0.weight"], new_model()[0].weight)
    assert parts["precision"].state_dict()["scale"] == 2.0**39
    assert not any(momentum.any() for momentum in parts["optimizer"].state_dict().values())


@pytest.mark.parametrize("name", ["lars", "lamb"])
@pytest.mark.parametrize("weight_decay", [0.01, 0])
def test_lars_and_lamb_follow_their_papers(name, weight_decay):
    torch.manual_seed(0)
    weights = {"weight": torch.randn(5, 4).double(), "bias": torch.randn(5).double()}
    expected = {key: [weight.clone(), 0, 0] for key, weight in weights.items()}
    options = Optimizer(name=name, lr=0.3, weight_decay=weight_decay, trust=0.02)
    optimizer = build_optimizer(weights, options, {"bias": 2}, no_decay={"bias"})
    for step in range(1, 6):
        for key, (w, m, v) in expected.items():
            g = weights[key].grad = 3 * torch.randn_like(w)
            decay, rate = (weight_decay, 0.3) if key == "weight" else (0, 0.6)
            if name == "lars":
                trust = 0.02 * w.norm() / (g.norm() + decay * w.norm()) if key == "weight" else 1
                change = m = 0.9 * m + trust * (g + decay * w)
            else:
                m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
                change = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-6) + decay * w
                change = change * (w.norm() / change.norm() if key == "weight" else 1)
            expected[key] = [w - rate * change, m, v]
        optimizer.step()
    assert largest_difference(weights, {key: w for key, (w, *_) in expected.items()}) < 1e-5


def test_a_static_loss_scale_skips_overflows_and_does_not_change():
    model = new_model()
    precision = Precision("fp16", model, torch.device("cpu"), static_scale=2.0**40)
    optimizer = build_optimizer(precision.parameters, Optimizer())
    for _ in range(20):
        precision.check_overflows()
        with precision.autocast():
            precision.backward(loss(model, batches()[0]))
        precision.unscale(optimizer)
        precision.update(optimizer)
    with pytest.raises(UnrecoverableError, match="20 steps overflowed"):
        precision.check_overflows()
    assert torch.equal(model[0].weight, new_model()[0].weight) and precision.state_dict()["scale"] == 2.0**40


def test_a_penalty_a_mask_and_clipping_give_the_weights_of_a_textbook_loop(backend):
    learner, parts = learner_for(backend)
    parameters, mask = learner.precision.parameters, torch.arange(32) % 2
    learner.hooks.append(L1Penalty([(parameters["1.weight"], 0.02)]))
    learner.hooks.extend([Masks(parameters, {"7.weight": mask}), Clipping(list(parameters.values()), 0.1, 0.05)])
    learn(learner, batches())
    optimizer = SGD((model := new_model()).parameters(), 0.1, 0.9, weight_decay=1e-4)
    for batch in batches():
        optimizer.zero_grad()
        (loss(model, batch) + 0.02 * model[1].weight.abs().sum()).backward()
        model[7].weight.grad *= mask
        gradients = [weight.grad.clamp_(-0.05, 0.05) for weight in model.parameters()]
        shrink = min(1, 0.1 / torch.cat([gradient.flatten() for gradient in gradients]).norm())
        torch._foreach_mul_(gradients, float(shrink))
        optimizer.step()
    assert largest_difference(parts["model"].state_dict(), model.state_dict()) < 1e-5


def test_the_moving_average_matches_timm_and_swapping_it_in_keeps_the_trained_weights(backend):
    learner, parts = learner_for(backend, "fp16-master")
    average, plain, timm_average = MovingAverage(parts["model"], 0.3, every=1), new_model(), None
    learner.hooks.append(average)
    for step, batch in enumerate(batches()):
        learner.train_step(step, iter([batch]))
        plain.load_state_dict(parts["model"].state_dict())
        timm_average = timm_average or ModelEmaV2(plain)
        timm_average.decay = min(0.3, (1 + step) / (10 + step))
        timm_average.update(plain)
    with average.swapped_in():
        for name in ("0.weight", "1.running_var"):
            torch.testing.assert_close(parts["model"].state_dict()[name], timm_average.module.state_dict()[name])
    assert largest_difference(parts["model"].state_dict(), plain.state_dict()) == 0


def test_a_hook_sees_unscaled_gradients(backend):
    class GradientRecorder(Hook):
        def before_update(self, step):
            self.gradient = learner.precision.parameters["0.weight"].grad.clone()

    learner, _ = learner_for(backend, "fp16-master", hooks=[recorder := GradientRecorder()])
    learn(learner, batches()[:1])
    loss(model := new_model(), batches()[0]).backward()
    torch.testing.assert_close(recorder.gradient, model[0].weight.grad, atol=1e-3, rtol=0)


def save_checkpoint(parts):
    write_checkpoint(Checkpoint("train", {}, {}, {name: part.state_dict() for name, part in parts.items()}), Path())


@pytest.mark.parametrize(
    ("precision", "name"),
    [
        ("fp32", "sgd"),
        ("fp32", "adamw"),
        ("fp16-master", "nesterov"),
        ("fp32", "lars"),
        ("fp32", "lamb"),
        ("fp16-pure", "sgd"),
    ],
)
def test_a_restored_learner_ends_exactly_as_an_unbroken_one(precision, name, backend):
    unbroken, unbroken_parts = learner_for(backend, precision, name=name)
    learn(unbroken, batches()[:5])
    save_checkpoint(unbroken_parts)
    learn(unbroken, batches()[5:])
    restored, parts = learner_for(backend, precision, name=name)
    for part, state in read_checkpoint(Path()).parts.items():
        parts[part].load_state_dict(state)
    learn(restored, batches()[5:])
    assert largest_difference(parts["model"].state_dict(), unbroken_parts["model"].state_dict()) == 0
    assert parts["precision"].state_dict() == unbroken_parts["precision"].state_dict()


@pytest.mark.parametrize("file", ["model.safetensors", "manifest.json"])
def test_a_changed_byte_is_noticed(file, backend):
    save_checkpoint(learner_for(backend)[1])
    Path(file).write_bytes(Path(file).read_bytes().replace(b"train", b"trein").replace(b"weight", b"wright", 1))
    with pytest.raises(DamagedCheckpoint, match=f"{file} does not match"):
        read_checkpoint(Path())

from pathlib import Path

import pytest
import torch
from driving import largest_difference
from learning import backend_on, batches, learn, learner_for, loss, new_model, plainly_trained
from torch.optim import SGD, AdamW

from launcher.runtime.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint, write_checkpoint
from launcher.runtime.hooks import Hook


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
    ours, theirs = parts["model"].state_dict(), plainly_trained(reference)
    # A bias before batch norm has only rounding for a gradient, which Adam scales up to full steps.
    for weights in (ours, theirs):
        del weights["0.bias"], weights["1.running_mean"]
    assert largest_difference(ours, theirs) < 1e-5


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 2e-3), ("fp16-master", 2e-3)])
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


def test_a_hook_sees_the_true_gradients(backend):
    class Peek(Hook):
        def before_update(self, step):
            self.gradient = learner.precision.parameters["0.weight"].grad.clone()

    learner, _ = learner_for(backend, "fp16-master", hooks=[peek := Peek()])
    learn(learner, batches()[:1])
    loss(model := new_model(), batches()[0]).backward()
    torch.testing.assert_close(peek.gradient, model[0].weight.grad, atol=1e-3, rtol=0)


def save(parts):
    write_checkpoint(Checkpoint("train", {}, {}, {name: part.state_dict() for name, part in parts.items()}), Path())


@pytest.mark.parametrize(("precision", "name"), [("fp32", "sgd"), ("fp32", "adamw"), ("fp16-master", "nesterov")])
def test_a_restored_learner_ends_exactly_as_an_unbroken_one(precision, name, backend):
    unbroken, unbroken_parts = learner_for(backend, precision, name=name)
    learn(unbroken, batches()[:5])
    save(unbroken_parts)
    learn(unbroken, batches()[5:])
    restored, parts = learner_for(backend, precision, name=name)
    for part, state in read_checkpoint(Path()).parts.items():
        parts[part].load_state_dict(state)
    learn(restored, batches()[5:])
    assert largest_difference(parts["model"].state_dict(), unbroken_parts["model"].state_dict()) == 0
    assert parts["precision"].state_dict() == unbroken_parts["precision"].state_dict()


@pytest.mark.parametrize("file", ["model.safetensors", "manifest.json"])
def test_a_changed_byte_is_noticed(file, backend):
    save(learner_for(backend)[1])
    Path(file).write_bytes(Path(file).read_bytes().replace(b"train", b"trein").replace(b"weight", b"wright", 1))
    with pytest.raises(DamagedCheckpoint, match=f"{file} does not match"):
        read_checkpoint(Path())

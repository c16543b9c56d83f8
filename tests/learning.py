"""Builds a Learner inside the test's own process, and a textbook training loop to compare it with."""

from contextlib import contextmanager

import tiny_models
import torch
from torch.nn import functional

from launcher.runtime.distributed.backend import connect
from launcher.runtime.distributed.world import World
from launcher.runtime.learner import Learner
from launcher.runtime.optimizers import OptimizerState, build_optimizer
from launcher.runtime.precision import FullWeights, Precision
from launcher.runtime.stopwatch import Stopwatch
from launcher.spec.options.optimizer import Optimizer


@contextmanager
def backend_on(device):
    backend = connect("ddp", World())
    backend.set_device(torch.device(device))
    try:
        yield backend
    finally:
        backend.close()


def new_model(device="cpu"):
    torch.manual_seed(0)
    model = tiny_models.stateful(4)
    model[-2].p = 0
    return model.to(device)


def batches(device="cpu"):
    random = torch.Generator().manual_seed(1)
    images, labels = torch.randn(10, 16, 3, 12, 12, generator=random), torch.randint(4, (10, 16), generator=random)
    return [{"image": x.to(device), "label": y.to(device)} for x, y in zip(images, labels, strict=True)]


def loss(model, batch):
    return functional.cross_entropy(model(batch["image"]).float(), batch["label"])


def learner_for(backend, precision="fp32", device="cpu", hooks=(), **options):
    """Return a learner for a tiny model, and the parts that its checkpoint would hold."""
    model = new_model(device).to(memory_format=torch.channels_last)
    arithmetic = Precision(precision, model, torch.device(device))
    optimizer = build_optimizer(arithmetic.parameters, Optimizer(**options))
    parts = {
        "model": FullWeights(model, arithmetic),
        "optimizer": OptimizerState(optimizer, arithmetic.parameters),
        "precision": arithmetic,
    }
    wrapped, stopwatch = backend.wrap(model, compress=False), Stopwatch(torch.device(device))
    return Learner(wrapped, loss, [1.0], optimizer, arithmetic, backend, list(hooks), stopwatch), parts


def learn(learner, training_batches):
    for step, batch in enumerate(training_batches):
        learner.train_step(step, iter([batch]))


def plainly_trained(make_optimizer, device="cpu"):
    """Return the weights that a textbook fp32 loop reaches on `batches()`."""
    model = new_model(device)
    optimizer = make_optimizer(model.parameters())
    for batch in batches(device):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return model.state_dict()

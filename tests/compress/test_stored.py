"""Checkpoints that the first release with compression wrote must still load. Never regenerate those files."""

import pytest
from driving import TESTS
from task_data import Prepared

from launcher.runtime.checkpoint.format import read_checkpoint
from launcher.trainer.model_builder import ModelBuilder


@pytest.mark.parametrize(("name", "logged"), [("pruned", 1.3161), ("int8", 1.4746)])
def test_a_stored_checkpoint_gives_the_loss_that_its_run_logged(name, logged):
    stored = read_checkpoint(TESTS / f"stored/{name}-checkpoint-format-1")
    prepared = Prepared(
        "data={root: generated, image_size: 16, max_val_samples: 50}", "model.name=tiny_models:Residual"
    )
    model = ModelBuilder(prepared.task, prepared.job.model, stored.architecture["widths"]).deployable_model(
        stored.parts["model"]
    )
    assert prepared.scores(lambda batch: model)["loss"] == pytest.approx(logged, abs=2e-3)

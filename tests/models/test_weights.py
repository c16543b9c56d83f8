import argparse
from pathlib import Path

import h5py
import pytest
import tiny_models
import torch
import torchvision
from driving import largest_difference

from launcher.errors import RequestError
from launcher.models.weight_files import read_tensors, serialize_tensors
from launcher.models.weights import load_weights
from launcher.spec.options.training import Model

STATE = tiny_models.stateful(4).state_dict()


def load_into_new_model(tensors, **options):
    """Load `tensors` into a new model, and return its state dict and the text of the notices."""
    model, notices = tiny_models.stateful(4), []
    load_weights(model, tensors, Model(**options), 4, notices.append)
    return model.state_dict(), "".join(notices)


@pytest.mark.parametrize("name", ["w.pt", "w.H5"])
def test_what_is_written_is_read(name):
    Path(name).write_bytes(serialize_tensors(STATE, Path(name).suffix))
    assert largest_difference(read_tensors(Path(name)), STATE) == 0


def test_a_training_scripts_checkpoint_and_nested_hdf5_groups_load():
    wrapped = {f"module._orig_mod.{name}": value for name, value in STATE.items()}
    torch.save({"epoch": 3, "args": argparse.Namespace(lr=1), "state_dict": wrapped, "optimizer": {}}, "last.pth.tar")
    with h5py.File("w.hdf5", "w") as file:
        for name, value in STATE.items():
            file[name.replace(".", "/")] = value.numpy().astype(">f8")
    for name in ("last.pth.tar", "w.hdf5"):
        assert largest_difference(load_into_new_model(read_tensors(Path(name)))[0], STATE) == 0


@pytest.mark.parametrize("name", ["w.pt", "w.h5", "w.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>404</html>"])
def test_the_error_names_a_file_that_holds_no_weights(name, content):
    Path(name).write_bytes(content)
    with pytest.raises(RequestError, match=name):
        read_tensors(Path(name))


def test_a_pickled_model_is_not_run():
    torch.save(tiny_models.plain(2), "whole.pt")
    with pytest.raises(RequestError, match="would run code"):
        read_tensors(Path("whole.pt"))


def test_a_prefix_is_suggested_and_stripped():
    two_models = {
        f"{part}.{name}": value * factor
        for part, factor in (("student", 1), ("teacher", 2))
        for name, value in STATE.items()
    }
    with pytest.raises(RequestError, match=r"Try model\.strip_prefix=student\."):
        load_into_new_model(two_models)
    assert largest_difference(load_into_new_model(two_models, strip_prefix="student")[0], STATE) == 0


def test_new_head_and_partial_still_load_the_other_weights():
    state, _ = load_into_new_model(STATE, new_head=True)
    assert [name for name in state if not torch.equal(state[name], STATE[name])] == ["7.weight", "7.bias"]
    mismatched = {name: value for name, value in STATE.items() if name != "0.bias"} | {
        "3.bias": torch.ones(2),
        "x": STATE["0.bias"],
    }
    state, report = load_into_new_model(mismatched, partial=True)
    assert "1 missing (0.bias); 1 unexpected (x); 1 of another shape (3.bias)" in report
    assert torch.equal(state["0.weight"], STATE["0.weight"])


def test_the_average_in_a_training_scripts_checkpoint_can_be_chosen():
    average = {"n_averaged": torch.tensor(3)} | {f"module.{name}": value for name, value in STATE.items()}
    torch.save({"model": tiny_models.stateful(4).state_dict(), "model_ema": average}, "last.pt")
    state, _ = load_into_new_model(read_tensors(Path("last.pt"), "model_ema"), strip_prefix="model_ema")
    assert largest_difference(state, STATE) == 0


def test_a_model_whose_layers_check_their_version_loads():
    model, weights = torchvision.models.mnasnet0_5(), dict(torchvision.models.mnasnet0_5().state_dict())
    load_weights(model, weights, Model(), 1000, print)
    assert largest_difference(model.state_dict(), weights) == 0

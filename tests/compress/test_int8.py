import copy
import io
import random
import subprocess
import sys

import pytest
import torch
from learning import backend_on
from task_data import Prepared

from launcher.compress.costs import layer_costs
from launcher.compress.int8 import WIDE, convert
from launcher.compress.quantization import Calibration, prepare
from launcher.trainer.model_builder import ModelBuilder

TASKS = {
    "classifier": ["model.name=tiny_models:Residual"],
    "yolov3": ["task=detection", "model.args={width: 0.1, depth: 0.1}"],
    "mobilenet": ["model.name=mobilenet_v2"],
}
ALONE = """
import sys, torch
images, expected = torch.load("pair.pt")
output = torch.export.load("int8.pt2").module()(images)
assert torch.equal(output[1] if isinstance(output, tuple) else output, expected)
assert not {"launcher", "torchao"} & sys.modules.keys()
"""


@pytest.mark.parametrize("name", ["classifier", *(pytest.param(n, marks=pytest.mark.verify) for n in list(TASKS)[1:])])
@torch.no_grad()
def test_the_int8_model_computes_what_was_trained_and_needs_only_torch(name):
    torch.manual_seed(0)
    prepared = Prepared("data={root: generated, image_size: 64}", *TASKS[name])
    model_builder, images = ModelBuilder(prepared.task, prepared.job.model, {}), torch.randn(5, 3, 64, 64)
    model = model_builder.plain()
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
        norm.weight.normal_(), norm.bias.normal_()  # also negative, as the folded scale then is
    prepare(model, layers := list(layer_costs(model, images)))
    model.train()(images)
    with backend_on("cpu") as backend:
        Calibration(model, backend).after_update(0)
    int8, seen = model_builder.finished(model.state_dict()), {}
    assert {int8.get_submodule(layer).weight.dtype for layer in layers} == {torch.int8}
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in int8.modules())

    # Layer by layer, from the same inputs: through a whole model, one different rounding would spread.
    for layer in layers:
        model.get_submodule(layer).register_forward_pre_hook(
            lambda _, given, at=layer: seen.update({at: given[0].clone()})
        )
    model.eval()(images)
    for layer in layers:
        int8.get_submodule(layer).register_forward_pre_hook(
            lambda _, given, at=layer: (
                errors.append((given[0] - seen[at]).abs().max() / seen[at].abs().max()) or seen[at]
            )
        )
    errors = []
    int8(images)
    assert len(errors) == len(layers) and max(errors) < 0.01 and torch.tensor(errors).median() < 1e-5

    deployed = prepared.task.deployed(int8 := model_builder.finished(model.state_dict()))(images[:1])
    torch.save((images[:1], deployed[1] if isinstance(deployed, tuple) else deployed), "pair.pt")
    with open("int8.pt2", "wb") as file:  # noqa: PTH123
        file.write(model_builder.program(int8))
    subprocess.run([sys.executable, "-I", "-c", ALONE], check=True)


def in_int8(layer, inputs):
    """What it gave in training, and the layer as a program for any size."""
    prepare(model := torch.nn.Sequential(layer), ["0"])
    model(inputs)
    with backend_on("cpu") as backend:
        Calibration(model, backend).after_update(0)
    trained = copy.deepcopy(model).eval()
    convert(model, {})
    free = dict.fromkeys([0, 2, 3] if inputs.dim() == 4 else [0], torch.export.Dim.AUTO)
    torch.export.save(torch.export.export(model, (inputs,), dynamic_shapes=[free]), file := io.BytesIO())
    return trained, torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_a_convolution_of_any_geometry_gives_in_int8_what_it_gave_in_training(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    kernel, stride, padding, dilation = ([draw.randint(least, 3) for _ in "hw"] for least in (1, 1, 0, 1))
    width, groups = [(WIDE, 1), (WIDE, 1), (WIDE, 2), (6, 1)][seed % 4]
    layer = torch.nn.Conv2d(4, width, 1 if seed % 3 == 0 else kernel, stride, padding, dilation, groups)
    trained, int8 = in_int8(layer, torch.randn(2, 4, 16, 17))
    for shape in ((1, 4, 10, 10), (3, 4, 12, 21)):
        torch.testing.assert_close(int8(maps := torch.randn(shape)), trained(maps), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_linear_layer_takes_sequences():
    torch.manual_seed(0)
    trained, int8 = in_int8(torch.nn.Linear(7, 5), torch.randn(2, 3, 7))
    torch.testing.assert_close(int8(rows := torch.randn(4, 3, 7)), trained(rows), atol=1e-4, rtol=0)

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
from launcher.compress.int8 import MIN_MATMUL_FILTERS, convert_to_int8
from launcher.compress.quantization import Calibration, insert_fake_quantization
from launcher.trainer.model_builder import ModelBuilder

TASKS = {
    "classifier": ["model.name=tiny_models:Residual"],
    "yolov3": ["task=detection", "model.args={width: 0.1, depth: 0.1}"],
    "mobilenet": ["model.name=mobilenet_v2"],
}
TORCH_ONLY_SCRIPT = """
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
    model = model_builder.float_model()
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
        norm.weight.normal_(), norm.bias.normal_()  # Some are negative, and so are their folded scales.
    insert_fake_quantization(model, layers := list(layer_costs(model, images)))
    model.train()(images)
    with backend_on("cpu") as backend:
        Calibration(model, backend).after_update(0)
    int8, float_inputs = model_builder.deployable_model(model.state_dict()), {}
    assert {int8.get_submodule(layer).weight.dtype for layer in layers} == {torch.int8}
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in int8.modules())

    # Each int8 layer gets the float model's input, because one different rounding would spread through a whole model.
    for layer in layers:
        model.get_submodule(layer).register_forward_pre_hook(
            lambda _, args, name=layer: float_inputs.update({name: args[0].clone()})
        )
    model.eval()(images)

    def compare_and_replace(name, args):
        errors.append((args[0] - float_inputs[name]).abs().max() / float_inputs[name].abs().max())
        return float_inputs[name]

    for layer in layers:
        int8.get_submodule(layer).register_forward_pre_hook(lambda _, args, name=layer: compare_and_replace(name, args))
    errors = []
    int8(images)
    assert len(errors) == len(layers) and max(errors) < 0.01 and torch.tensor(errors).median() < 1e-5

    deployed = prepared.task.for_export(int8 := model_builder.deployable_model(model.state_dict()))(images[:1])
    torch.save((images[:1], deployed[1] if isinstance(deployed, tuple) else deployed), "pair.pt")
    with open("int8.pt2", "wb") as file:  # noqa: PTH123
        file.write(model_builder.export_pt2(int8))
    subprocess.run([sys.executable, "-I", "-c", TORCH_ONLY_SCRIPT], check=True)


def quantize_and_export(layer, inputs):
    """Calibrate the layer on `inputs`, and return it both fake-quantized and as an int8 program for any size."""
    insert_fake_quantization(model := torch.nn.Sequential(layer), ["0"])
    model(inputs)
    with backend_on("cpu") as backend:
        Calibration(model, backend).after_update(0)
    trained = copy.deepcopy(model).eval()
    convert_to_int8(model, {})
    dynamic_dims = dict.fromkeys([0, 2, 3] if inputs.dim() == 4 else [0], torch.export.Dim.AUTO)
    torch.export.save(torch.export.export(model, (inputs,), dynamic_shapes=[dynamic_dims]), file := io.BytesIO())
    return trained, torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_a_convolution_of_any_geometry_gives_in_int8_what_it_gave_in_training(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    kernel, stride, padding, dilation = ([rng.randint(low, 3) for _ in "hw"] for low in (1, 1, 0, 1))
    width, groups = [(MIN_MATMUL_FILTERS, 1), (MIN_MATMUL_FILTERS, 1), (MIN_MATMUL_FILTERS, 2), (6, 1)][seed % 4]
    layer = torch.nn.Conv2d(4, width, 1 if seed % 3 == 0 else kernel, stride, padding, dilation, groups)
    trained, int8 = quantize_and_export(layer, torch.randn(2, 4, 16, 17))
    for shape in ((1, 4, 10, 10), (3, 4, 12, 21)):
        torch.testing.assert_close(int8(maps := torch.randn(shape)), trained(maps), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_linear_layer_takes_sequences():
    torch.manual_seed(0)
    trained, int8 = quantize_and_export(torch.nn.Linear(7, 5), torch.randn(2, 3, 7))
    torch.testing.assert_close(int8(rows := torch.randn(4, 3, 7)), trained(rows), atol=1e-4, rtol=0)

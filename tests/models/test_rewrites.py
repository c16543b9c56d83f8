import pytest
import timm
import torch
import torchvision

from launcher.errors import RequestError
from launcher.models import dropout, initialisation
from launcher.models.patterns import match_parameters


@pytest.fixture
def resnet():
    torch.manual_seed(0)
    return torchvision.models.resnet18(num_classes=7)


def test_patterns_name_layers_globs_and_kinds(resnet):
    assert match_parameters(resnet, "fc", "") == ["fc.weight", "fc.bias"]
    assert match_parameters(resnet, "layer[12].0.conv1", "") == ["layer1.0.conv1.weight", "layer2.0.conv1.weight"]
    one_dimensional = {name for name, weight in resnet.named_parameters() if weight.dim() == 1}
    assert {*match_parameters(resnet, "norms", ""), *match_parameters(resnet, "biases", "")} == one_dimensional
    with pytest.raises(RequestError, match=r"optimizer\.freeze: layers1 matches no parameter\. Did you mean layer1"):
        match_parameters(resnet, "layers1", "optimizer.freeze")


def test_the_last_gammas_are_those_that_the_libraries_zero(resnet):
    def zeroed_weights(model):
        return [name for name, weight in model.named_parameters() if "weight" in name and not weight.any()]

    reference = zeroed_weights(torchvision.models.resnet18(zero_init_residual=True))
    for model in (resnet, timm.create_model("resnet18", zero_init_last=False)):
        initialisation.zero_last_gammas(model)
        assert zeroed_weights(model) == reference != []


@pytest.mark.parametrize(("method", "variance"), [("kaiming-uniform", 2 / 1152), ("xavier-normal", 2 / (1152 + 2304))])
def test_an_initialisation_has_its_variance(method, variance, resnet):
    initialisation.initialise(resnet, method)
    assert resnet.layer3[0].conv1.weight.var().item() == pytest.approx(variance, rel=0.02)


def test_a_frozen_batch_norm_keeps_its_statistics(resnet):
    initialisation.freeze(resnet, ["conv1", "bn1"])
    resnet.train()(torch.randn(2, 3, 32, 32)).sum().backward()
    assert resnet.conv1.weight.grad is None and not resnet.bn1.running_mean.any()
    assert resnet.layer1[0].bn1.running_mean.any()


def test_drop_block_drops_what_torchvisions_does():
    drop, maps = dropout.DropBlock(5), torch.ones(64, 32, 14, 14)
    drop.rate.fill_(0.2)
    ours, reference = drop(maps), torchvision.ops.drop_block2d(maps, 0.2, 5)
    assert (ours == 0).float().mean().item() == pytest.approx((reference == 0).float().mean().item(), abs=0.015)
    assert ours.mean().item() == pytest.approx(1)
    # Only whole 5 x 5 blocks are dropped, so no map has between 1 and 24 zeros.
    assert set((ours == 0).sum((2, 3)).flatten().tolist()).isdisjoint(range(1, 25))


@pytest.mark.parametrize(
    "add", [lambda m: dropout.add_dropout(m, 7, 0.5), lambda m: dropout.add_drop_block(m, ["layer3"], 3)]
)
def test_dropout_and_drop_block_act_only_in_training_and_rename_no_weight(add, resnet):
    images, names = torch.randn(2, 3, 64, 64), list(resnet.state_dict())
    expected = resnet.eval()(images)
    add(resnet)
    for module in resnet.modules():
        getattr(module, "rate", torch.zeros(())).fill_(0.5)
    assert torch.equal(resnet(images), expected) and list(resnet.state_dict()) == names
    assert not torch.equal(resnet.train()(images), resnet(images))

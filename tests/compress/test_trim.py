import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves

from launcher.compress.channel_tracer import trace_channels
from launcher.compress.clustering import cluster_filters
from launcher.compress.costs import count_flops
from launcher.compress.trim import (
    DROPPED,
    filter_matrix,
    input_targets,
    row_targets,
    targets_from_mask,
    trim_state_dict,
)
from launcher.models.pruned_widths import merge_widths, narrow, widths_to_fit
from launcher.spec.options.compression import Compress
from launcher.tasks.detection import yolo


class Tangled(nn.Module):
    """A sum, a concatenation, a depthwise and a grouped convolution, a gate, a flatten, and a softmax over channels."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.other = nn.Conv2d(3, 12, 1), nn.Conv2d(3, 12, 3, 1, 1), nn.Conv2d(3, 10, 1)
        self.norm, self.depthwise, self.mix = (
            nn.BatchNorm2d(34),
            nn.Conv2d(34, 34, 3, 4, groups=34),
            nn.Conv2d(34, 24, 1),
        )
        self.grouped, self.gate = nn.Conv2d(24, 16, 1, groups=4), nn.Conv2d(16, 16, 1)
        self.soft, self.after = nn.Conv2d(16, 6, 1), nn.Conv2d(6, 8, 1)
        self.hidden, self.head = nn.Linear(8 * 4, 20), nn.Linear(20, 5)

    def forward(self, images):
        both = self.left(images) + self.right(images)
        maps = self.depthwise(self.norm(torch.cat([both, self.other(images), both.relu()], 1)))
        maps = self.grouped(self.mix(maps).relu())
        maps = maps * self.gate(maps.mean((2, 3), keepdim=True)).sigmoid()
        maps = nn.functional.adaptive_avg_pool2d(self.after(self.soft(maps).softmax(1)), 2)
        return self.head(self.hidden(maps.view(len(maps), -1)).relu())


MODELS = {
    "tangled": Tangled,
    "resnet50": torchvision.models.resnet50,
    "mobilenet_v2": torchvision.models.mobilenet_v2,
}
SLOW_MODELS = {
    "resnext50": torchvision.models.resnext50_32x4d,
    "densenet121": torchvision.models.densenet121,
    "efficientnet_b0": torchvision.models.efficientnet_b0,
    "googlenet": lambda: torchvision.models.googlenet(init_weights=False),
    "timm's regnety": lambda: timm.create_model("regnety_004"),
    "yolov3": lambda: yolo.yolov3(3, width=0.25, depth=0.2),
    "lraspp": lambda: torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
}


def build_with_statistics(build, images):
    """Build the model in double precision, with random batch-norm parameters and the statistics of `images`."""
    torch.manual_seed(0)
    model = build().double()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 1.0
        nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.normal_(norm.bias, std=0.2)
    model(images)
    return model.eval()


def load_narrowed(build, state, widths=None):
    """Build the model with layers as narrow as those of the trimmed `state`, and load `state` into it."""
    narrow(model := build().double(), widths or widths_to_fit(model, state))
    model.load_state_dict(state)
    return model.eval()


def max_output_difference(model, other, images):
    pairs = list(zip(tree_leaves(model(images)), tree_leaves(other(images)), strict=True))
    assert all(first.std(0).max() > 1e-6 for first, _ in pairs)
    return max((first - second).abs().max() for first, second in pairs)


@pytest.mark.parametrize("name", [*MODELS, *(pytest.param(name, marks=pytest.mark.verify) for name in SLOW_MODELS)])
@torch.no_grad()
def test_trimming_merged_clusters_changes_no_output(name):
    build, images = (MODELS | SLOW_MODELS)[name], torch.randn(4, 3, 64, 64, dtype=torch.float64)
    channels, model = trace_channels(build(), images[:2].float()), build_with_statistics(build, images)
    state, counts, merge_targets = model.state_dict(), channels.uniform_kept_counts(Compress(keep_flops=0.65)), []
    for group, count in zip(channels.groups, counts, strict=True):
        blocks, per_block = filter_matrix(state, group)[:, :16].chunk(group.blocks), count // group.blocks
        merge_targets.append(torch.cat([cluster_filters(b, per_block) + i * len(b) for i, b in enumerate(blocks)]))
    for tensor, targets in row_targets(state, channels.groups, merge_targets).items():
        state[tensor].copy_(state[tensor][targets])
    small = load_narrowed(build, trim_state_dict(state, channels.groups, merge_targets))
    assert max_output_difference(model, small, images) < 1e-8
    left = count_flops(small, images) / count_flops(model, images)
    assert 0.55 < left <= 0.65 and left == pytest.approx(channels.flops_left(counts))


@torch.no_grad()
def test_dropping_channels_twice_equals_masking_their_inputs():
    images = torch.randn(4, 3, 16, 16, dtype=torch.float64)
    model, widths = build_with_statistics(Tangled, images), {}
    for _ in range(2):
        groups, state = trace_channels(model, images).groups, model.eval().state_dict()
        merge_targets = [targets_from_mask(torch.rand(g.blocks, g.size // g.blocks).argsort(1) > 0) for g in groups]
        after = trim_state_dict(state, groups, merge_targets)
        for name, targets in input_targets(state, groups, merge_targets).items():
            for block, columns in zip(state[name].chunk(len(targets)), targets, strict=True):
                block[:, columns == DROPPED] = 0
        widths = merge_widths(widths, widths_to_fit(model, after))
        small = load_narrowed(Tangled, after, widths)
        assert max_output_difference(model, small, images) < 1e-10
        model = small


def test_what_cannot_be_pruned_is_named_with_the_reason():
    channels = trace_channels(Tangled(), torch.zeros(2, 3, 16, 16))
    assert channels.left_whole == {"soft": "it reaches softmax", "head": "it is an output of the model"}
    assert [(g.layers, g.blocks) for g in channels.groups][:4] == [
        *[(["left", "right"], 1), (["other"], 1)],
        *[(["mix"], 4), (["grouped", "gate"], 4)],
    ]


def test_k_means_finds_planted_clusters_and_leaves_none_empty():
    torch.manual_seed(0)
    truth = torch.randint(7, [60])
    targets = cluster_filters(torch.randn(7, 9)[truth] + 0.01 * torch.randn(60, 9), 7)
    assert torch.equal(targets[:, None] == targets, truth[:, None] == truth) and torch.equal(targets[targets], targets)
    assert len(cluster_filters(torch.zeros(10, 3), 6).unique()) == 6

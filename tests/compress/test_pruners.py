import pytest
import tiny_models
import torch
from driving import write_job
from learning import backend_on

from launcher import RequestError, load_job
from launcher.compress.centripetal import CentripetalPruner
from launcher.compress.channel_tracer import trace_channels
from launcher.compress.oracle import OraclePruner
from launcher.compress.pruner import MagnitudePruner, PruningContext
from launcher.compress.trim import DROPPED


@pytest.fixture
def make_context():
    torch.manual_seed(0)
    channels = trace_channels(model := tiny_models.Residual(10), torch.zeros(2, 3, 16, 16))

    def run_on_samples():
        model(torch.randn(8, 3, 16, 16))

    with backend_on("cpu") as backend:

        def make_context(*overrides, steps=600):
            job = load_job(write_job("job.yaml"), ["model.weights=start.pt", "compress.keep_flops=0.9", *overrides])
            parameters, multipliers = dict(model.named_parameters()), {"branch.0.weight": 0.5}
            return PruningContext(job, channels, model, parameters, multipliers, backend, steps, 0.05, run_on_samples)

        yield make_context


def test_a_centripetal_gradient_is_the_clusters_mean_plus_the_pull(make_context):
    pruner = CentripetalPruner(context := make_context("compress={method: csgd, strength: 2}"))
    pruner.start()
    for weight in context.model.parameters():
        weight.grad = torch.randn_like(weight.data.normal_())
    gradients = {name: weight.grad.clone() for name, weight in context.parameters.items()}
    pruner.before_update(0)
    outer, inner = pruner.merge_targets()
    assert len(outer.unique()) + len(inner.unique()) < 28
    for name, targets, strength in [
        ("stem.0.weight", outer, 2),
        ("branch.4.bias", outer, 0.2),
        ("branch.0.weight", inner, 4),
    ]:
        weight = context.parameters[name]
        for row, target in enumerate(targets):
            cluster = targets == target
            expected = gradients[name][cluster].mean(0) + strength * (weight[row] - weight[cluster].mean(0))
            assert torch.allclose(weight.grad[row], expected, atol=1e-5)


@torch.no_grad()
def test_filters_that_respond_alike_share_a_cluster_whatever_their_weights(make_context):
    pruner = CentripetalPruner(context := make_context("compress={method: csgd, keep_flops: null, keep_width: 0.94}"))
    filters = context.model.branch[0].weight
    filters[9] = 20 * filters[4]  # The batch norm removes the factor.
    pruner.start()
    targets = pruner.merge_targets()[1]
    assert targets[9] == targets[4] and len(targets.unique()) == 15


def test_too_few_steps_are_refused_at_the_start(make_context):
    with pytest.raises(RequestError, match=r"no strength merges clusters in 40 steps\. Raise compress\.epochs"):
        CentripetalPruner(make_context("compress.method=csgd", steps=30)).start()
    assert "unlikely to merge" in CentripetalPruner(make_context("compress={method: csgd, strength: 0.001}")).start()
    with pytest.raises(RequestError, match=r"Lower compress\.delay"):
        OraclePruner(make_context("compress.method=aofp")).start()


@torch.no_grad()
def test_the_oracle_finds_the_filters_that_nothing_reads_and_leaves_batch_norm_alone(make_context):
    context = make_context("compress={method: aofp, interval: 2, delay: 0, threshold: 1e-6, keep_flops: 0.9}")
    model, useless = context.model, [2, 5, 11, 12]
    model.branch[3].weight[:, useless] = 0
    model.branch[0].weight[useless] *= 9  # Pruning by magnitude would drop these filters last.
    pruner, step = OraclePruner(context), 0
    while not pruner.is_over(step):
        pruner.before_step(step)
        model(torch.randn(200, 3, 16, 16))
        pruner.after_update(step)
        step += 1
    outer, inner = ((targets == DROPPED).nonzero().flatten().tolist() for targets in pruner.merge_targets())
    assert outer == [] and len(inner) == 2 and set(inner) < set(useless)
    assert pruner.reason_not_to_trim(0) is None and model.branch[4].num_batches_tracked == step


@torch.no_grad()
def test_magnitude_drops_the_smallest_filters(make_context):
    context = make_context("compress={method: magnitude, keep_flops: null, keep_width: 0.875}")
    context.model.branch[0].weight[[3, 9]] /= 9
    assert (MagnitudePruner(context).merge_targets()[1] == DROPPED).nonzero().flatten().tolist() == [3, 9]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["compress.method=csgd"], "keep_flops says how much to leave"),
        (["compress={method: csgd, keep_flops: 65}"], "less than 1"),
        (["compress={method: csgd, keep_flops: 0.5}", "optimizer.name=adamw"], "would not merge"),
        (["compress={method: aofp, keep_width: 0.5}"], "would do nothing for aofp"),
        (["compress.method=qat", "model.weights=null"], "starts from a trained model"),
        (["compress.method=qat", "train.precision=bf16"], "Use auto or fp32"),
        (["compress.keep_flops=0.5"], "needs compress.method"),
    ],
)
def test_mistakes_are_caught_before_the_queue(overrides, message):
    with pytest.raises(RequestError, match=message):
        load_job(write_job("job.yaml"), ["model.weights=start.pt", *overrides])


def test_a_mistyped_method_is_one_mistake():
    with pytest.raises(RequestError, match="Did you mean csgd") as refusal:
        load_job(write_job("job.yaml"), ["compress={method: cgsd, keep_flops: 0.5}"])
    assert len(str(refusal.value).splitlines()) == 1

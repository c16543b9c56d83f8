import io

import numpy as np
import pytest
import torch
from driving import write_job
from learning import backend_on
from PIL import Image
from timm.loss import SoftTargetCrossEntropy
from torchvision import transforms

from launcher import load_job
from launcher.data.generated import GeneratedImages
from launcher.data.sampler import TrainSampler, validation_requests
from launcher.tasks.classification.task import Classification
from launcher.tasks.prediction_writer import PredictionWriter


def task_with(*overrides):
    job = load_job(write_job("job.yaml"), overrides)
    return Classification(job, {"classes": list("0123456789")}, torch.device("cpu"))


def filled(dataset, order):
    images = np.empty(order.shape, np.uint8)
    labels = dataset.fill(order, images).arrays["label"]
    return {"image": torch.from_numpy(images), "label": torch.from_numpy(labels)}


@pytest.mark.parametrize("mixing", ["{mixup: 0.8}", "{cutmix: 1}", "{mixup: 0.8, cutmix: 1}"])
def test_the_loss_is_that_of_soft_labels_in_the_shares_that_the_pixels_have(mixing):
    options = ["train.label_smoothing=0.1", "data={mean: [0, 0, 0], std: [1, 1, 1]}", "augment.mix_off_epochs=1"]
    task, logits, labels = task_with(f"augment={mixing}", *options), torch.randn(3, 10), torch.arange(3)
    [hook], seen, own = task.hooks(steps_per_epoch=20).values(), [], []
    images = (255 * torch.eye(3)).byte()[:, None, None].expand(3, 16, 16, 3)  # image N is all of colour N
    for step in range(40):
        hook.before_step(step)
        ours = task.loss(lambda mixed: (seen.append(mixed), logits)[1], {"image": images, "label": labels})
        shares = torch.nn.functional.pad(seen[-1].mean((2, 3)), (0, 7))
        torch.testing.assert_close(ours, SoftTargetCrossEntropy()(logits, 0.9 * shares + 0.01))
        own.append(round(shares[0, 0].item(), 4))
    assert len(set(own[:20])) > 10 and set(own[20:]) == {1}


@pytest.mark.parametrize(
    "augment", ["policy: rand", "policy: auto", "policy: trivial", "color_jitter: 0.4", "lighting: 0.1", "erasing: 0.9"]
)
def test_an_augmentation_depends_on_the_position_alone_and_leaves_dropouts_draws_alone(augment):
    source, state = GeneratedImages("train"), torch.get_rng_state()

    def batch(task, ranks):
        samplers = (TrainSampler(2000, 12, None, [16], 0, rank, ranks) for rank in range(ranks))
        return torch.cat(
            [filled(task.dataset("train", source), next(s.batch_requests(range(1))))["image"] for s in samplers]
        )

    ours, plain = batch(task_with(f"augment={{{augment}}}"), 1), batch(task_with(), 1)
    assert torch.equal(ours, batch(task_with(f"augment={{{augment}}}"), 3)) and torch.equal(
        state, torch.get_rng_state()
    )
    assert (ours != plain).flatten(1).any(1).sum() >= 6


def test_repeats_fill_a_batch_with_fewer_images_each_with_draws_of_its_own():
    batch_requests = list(TrainSampler(100, 12, None, [16], 0, 0, 1, repeats=3).batch_requests(range(8)))
    indices, keys = (np.concatenate([order[part] for order in batch_requests]) for part in (0, 1))
    assert set(np.bincount(indices)) == {0, 3} and len(set(keys)) == 96 and (indices[1:] != indices[:-1]).all()


def test_ten_crops_are_torchvisions_and_their_probabilities_are_averaged():
    task, source = task_with("data={ten_crop: true, val_resize: 20}"), GeneratedImages("val")
    model = task.model().eval()
    [order] = validation_requests(len(source.labels), 6, 6, 16, 0, 1, views=5)
    dataset = task.dataset("val", source)
    (evaluator := task.evaluator(dataset, PredictionWriter())).update(model, filled(dataset, order))
    prepare = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    )
    losses = []
    for index in order.indices[::5]:
        crops = transforms.TenCrop(16)(transforms.Resize(20)(Image.open(io.BytesIO(source.read(index)))))
        chances = model(torch.stack(list(map(prepare, crops)))).softmax(1).mean(0)
        losses.append(-chances[source.labels[index]].log().item())
    with backend_on("cpu") as backend:
        result = evaluator.result(backend)
    assert (result["samples"], result["loss"]) == (6, pytest.approx(np.mean(losses), abs=2e-3))

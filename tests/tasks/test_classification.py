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
from launcher.data.generated_images import GeneratedImages
from launcher.data.sampler import TrainSampler, validation_requests
from launcher.tasks.classification.task import Classification
from launcher.tasks.prediction_writer import PredictionWriter


def task_with(*overrides):
    """Return a classification task of ten classes, for a job with these overrides."""
    job = load_job(write_job("job.yaml"), overrides)
    return Classification(job, {"classes": list("0123456789")}, torch.device("cpu"))


def load_batch(dataset, request):
    images = np.empty(request.shape, np.uint8)
    labels = dataset.fill(request, images).arrays["label"]
    return {"image": torch.from_numpy(images), "label": torch.from_numpy(labels)}


@pytest.mark.parametrize("mixing", ["{mixup: 0.8}", "{cutmix: 1}", "{mixup: 0.8, cutmix: 1}"])
def test_the_mixed_loss_uses_soft_labels_in_the_proportions_of_the_mixed_pixels(mixing):
    options = ["train.label_smoothing=0.1", "data={mean: [0, 0, 0], std: [1, 1, 1]}", "augment.mix_off_epochs=1"]
    task, logits, labels = task_with(f"augment={mixing}", *options), torch.randn(3, 10), torch.arange(3)
    [hook], model_inputs, kept_shares = task.hooks(steps_per_epoch=20).values(), [], []
    images = (255 * torch.eye(3)).byte()[:, None, None].expand(3, 16, 16, 3)  # Image N is pure colour channel N.
    for step in range(40):
        hook.before_step(step)
        ours = task.loss(lambda mixed: (model_inputs.append(mixed), logits)[1], {"image": images, "label": labels})
        shares = torch.nn.functional.pad(model_inputs[-1].mean((2, 3)), (0, 7))
        torch.testing.assert_close(ours, SoftTargetCrossEntropy()(logits, 0.9 * shares + 0.01))
        kept_shares.append(round(shares[0, 0].item(), 4))
    assert len(set(kept_shares[:20])) > 10 and set(kept_shares[20:]) == {1}


@pytest.mark.parametrize(
    "augment", ["policy: rand", "policy: auto", "policy: trivial", "color_jitter: 0.4", "lighting: 0.1", "erasing: 0.9"]
)
def test_augmentation_is_the_same_for_any_number_of_ranks_and_leaves_the_global_generator_alone(augment):
    source, state = GeneratedImages("train"), torch.get_rng_state()

    def first_batch(task, ranks):
        samplers = (TrainSampler(2000, 12, None, [16], 0, rank, ranks) for rank in range(ranks))
        requests = (next(sampler.batch_requests(range(1))) for sampler in samplers)
        return torch.cat([load_batch(task.dataset("train", source), request)["image"] for request in requests])

    augmented, plain = first_batch(task_with(f"augment={{{augment}}}"), 1), first_batch(task_with(), 1)
    assert torch.equal(augmented, first_batch(task_with(f"augment={{{augment}}}"), 3))
    assert torch.equal(state, torch.get_rng_state())
    assert (augmented != plain).flatten(1).any(1).sum() >= 6


def test_repeats_fill_a_batch_with_fewer_images_and_give_each_copy_its_own_random_key():
    batch_requests = list(TrainSampler(100, 12, None, [16], 0, 0, 1, repeats=3).batch_requests(range(8)))
    indices, keys = (np.concatenate([request[part] for request in batch_requests]) for part in (0, 1))
    assert set(np.bincount(indices)) == {0, 3} and len(set(keys)) == 96 and (indices[1:] != indices[:-1]).all()


def test_ten_crops_match_torchvision_and_their_probabilities_are_averaged():
    task, source = task_with("data={ten_crop: true, val_resize: 20}"), GeneratedImages("val")
    model = task.model().eval()
    [request] = validation_requests(len(source.labels), 6, 6, 16, 0, 1, views=5)
    dataset = task.dataset("val", source)
    (evaluator := task.evaluator(dataset, PredictionWriter())).update(model, load_batch(dataset, request))
    prepare = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    )
    losses = []
    for index in request.indices[::5]:
        crops = transforms.TenCrop(16)(transforms.Resize(20)(Image.open(io.BytesIO(source.read(index)))))
        probabilities = model(torch.stack(list(map(prepare, crops)))).softmax(1).mean(0)
        losses.append(-probabilities[source.labels[index]].log().item())
    with backend_on("cpu") as backend:
        result = evaluator.result(backend)
    assert (result["samples"], result["loss"]) == (6, pytest.approx(np.mean(losses), abs=2e-3))

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score
from task_data import Prepared, write_masks
from torch import nn

from launcher import RequestError
from launcher.spec.tasks.segmentation import SegmentationOptions
from launcher.tasks.prediction_writer import PredictionWriter
from launcher.tasks.segmentation.inference import predict_probabilities, window_starts
from launcher.tasks.segmentation.mask_folders import IGNORED

SEGMENTATION = ["task=segmentation", "data={root: scenes, image_size: 24}", "segmentation.ignore=7"]


@pytest.fixture
def masks():
    """Write four images with masks of different heights into both splits of `scenes`, and return the masks."""
    rng = np.random.default_rng(0)
    arrays = [rng.choice([0, 1, 2, 4, 7], (3 + n, 5)).astype(np.uint8).repeat(8, 0).repeat(8, 1) for n in range(4)]
    for split in ("train", "val"):
        write_masks(f"scenes/{split}", arrays)
    return arrays


def test_the_scores_match_scikit_learn_on_the_palette_pngs(masks):
    torch.manual_seed(0)
    model, prepared = nn.Conv2d(3, 5, 5, padding=2).requires_grad_(False), Prepared(*SEGMENTATION)
    model.bias[3] = -99  # Class 3 is then neither present nor predicted.
    ours = prepared.scores(lambda batch: model, PredictionWriter(Path("drawn"), range(4)))
    drawn = [Image.open(f"drawn/masks/{number}.png") for number in range(4)]
    truth, predicted = (np.concatenate([np.ravel(mask) for mask in group]) for group in (masks, drawn))
    truth, predicted = truth[truth != 7], predicted[truth != 7]
    assert {picture.mode for picture in drawn} == {"P"} and np.isnan(ours["iou/3"]) and len(set(predicted)) > 1
    ious = [ours[f"iou/{label}"] for label in (0, 1, 2, 4)]
    assert ious == pytest.approx(100 * jaccard_score(truth, predicted, average=None))
    assert ours["miou"] == pytest.approx(100 * jaccard_score(truth, predicted, average="macro"))
    assert (ours["pixel_accuracy"], ours["samples"]) == (pytest.approx(100 * accuracy_score(truth, predicted)), 4)


def test_an_augmented_mask_stays_on_its_image(masks):
    for batch, _ in Prepared(*SEGMENTATION, "data.mean=[1, 1, 1]").batches(steps=10):
        red, mask = batch["image"][..., 0].float(), batch["mask"]
        assert (mask[batch["image"][..., 1] == 255] == IGNORED).all()
        # Resizing blends the image's colours at the edges between classes, so only uniform areas are compared.
        uniform = nn.functional.max_pool2d(red, 3, 1, 1) == -nn.functional.max_pool2d(-red, 3, 1, 1)
        compared = uniform & (red < 255)
        assert torch.equal(red[compared], 20 * mask.where(mask != IGNORED, 7)[compared].float())


def test_the_loss_does_not_depend_on_how_a_batch_is_divided(masks):
    prepared, model = Prepared(*SEGMENTATION), nn.Conv2d(3, 5, 3, 2)
    [(batch, _)] = prepared.batches()
    batch["mask"][0] = IGNORED
    parts = [prepared.task.loss(model, {name: part[row : row + 1] for name, part in batch.items()}) for row in range(4)]
    assert prepared.task.loss(model, batch).item() == pytest.approx(sum(parts).item() / 4)


def test_windows_cover_any_length_with_the_overlap_asked_for():
    rng = random.Random(0)
    for _ in range(500):
        length, side, overlap = rng.randint(1, 300), rng.randint(10, 80), rng.uniform(0, 0.9)
        starts = window_starts(length, side, overlap)
        assert (starts[0], starts[-1]) == (0, max(0, length - side)) and (np.diff(starts) <= side * (1 - overlap)).all()


@torch.no_grad()
def test_scales_flips_and_windows_are_put_back_where_they_belong():
    torch.manual_seed(0)
    ramp = torch.stack([*torch.meshgrid(torch.linspace(-1, 1, 40), torch.linspace(-1, 1, 60), indexing="ij")])[None]
    model, shapes = nn.Conv2d(2, 4, 1), set()
    expected = model(ramp).softmax(1)
    model.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape[2:]))
    actual = predict_probabilities(model, ramp, (40, 60), 32, SegmentationOptions(scales=[0.5, 1, 1.5], flip=True))
    assert (actual - expected).abs().max() < 0.005 and shapes == {(20, 30), (32, 32)}


def test_palette_masks_and_odd_letter_case_give_the_same_labels(masks):
    (palette := Image.fromarray(masks[0])).putpalette(range(255, 0, -1))
    Path("scenes/val/masks/0.png").unlink()
    palette.save("scenes/val/masks/0.PNG")
    Image.fromarray(masks[1]).convert("RGB").save("scenes/val/masks/1.png")
    for (batch, _), mask in zip(Prepared(*SEGMENTATION).batches("val"), masks, strict=True):
        assert (batch["mask"][0].numpy() == np.where(mask == 7, IGNORED, mask.astype(int))).all()


def test_mistakes_in_the_masks_are_named_before_training(masks):
    with pytest.raises(RequestError, match=r"images/0\.png: its mask has the label 7.*segmentation\.ignore"):
        Prepared(*SEGMENTATION[:2], "segmentation.num_classes=5")
    Path("scenes/val/masks/2.png").unlink()
    with pytest.raises(RequestError, match=r"no mask, such as .*val/images/2\.png"):
        Prepared(*SEGMENTATION)
    for file in Path("scenes/train/images").iterdir():
        Image.open(file).save(f"scenes/train/masks/{file.name}")
    with pytest.raises(RequestError, match="its mask has colours"):
        Prepared(*SEGMENTATION, splits=("train",))


def test_a_mask_of_another_size_is_named_and_replaced(masks):
    Image.fromarray(masks[1]).save("scenes/train/masks/0.png")
    [(_, unreadable)] = Prepared(*SEGMENTATION).batches()
    assert list(unreadable.values()) == ["it is 40 x 24, but its mask is 40 x 32"]


@pytest.mark.parametrize("count", ["2", "null"])
def test_masks_of_black_and_white_are_two_classes_and_ignoring_white_is_refused(count, masks):
    for split in ("train", "val"):
        write_masks(f"scenes/{split}", [np.uint8(255) * (mask == 1) for mask in masks])
    options = [*SEGMENTATION[:2], f"segmentation.num_classes={count}"]
    with pytest.raises(RequestError, match="only one class that is not ignored"):
        Prepared(*options)
    batch, _ = next(Prepared(*options, "segmentation.ignore=[]").batches("val"))
    assert (batch["mask"][0].numpy() == (masks[0] == 1)).all()


def test_a_photo_that_was_labelled_upright_is_turned_as_its_exif_tag_says(masks):
    (tags := Image.Exif())[0x0112] = 6
    Image.open("scenes/val/images/0.png").rotate(90, expand=True).save("scenes/val/images/0.png", exif=tags)
    batch, _ = next(Prepared(*SEGMENTATION).batches("val"))
    assert (batch["pixels"][0, ..., 0].numpy() == 20 * masks[0]).all()

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.stats import ks_2samp
from timm.data import Mixup, RandomResizedCropAndInterpolation
from timm.data.random_erasing import RandomErasing

from s4ext.training.augment import erase, flip, mix, shift
from s4ext.training.crops import random_boxes, resized_crops

DRAWS = 3000


def assert_alike(ours, theirs):
    """Each row holds samples of one quantity. Chance exceeds the bound once in 1,000."""
    for number, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        assert ks_2samp(one, other, method="asymp").statistic < 0.05, number


def outline(masks):
    """The area, height, width, top and left of each mask's box."""
    rows, columns = masks.any(2).int(), masks.any(1).int()
    return masks.sum((1, 2)), rows.sum(1), columns.sum(1), rows.argmax(1), columns.argmax(1)


def test_flip_mirrors_about_half_of_the_images():
    images = torch.randn(400, 2, 3, 3)
    flipped = flip(images)
    mirrored = (flipped == images[..., [2, 1, 0]]).flatten(1).all(1)
    assert torch.equal(flipped[~mirrored], images[~mirrored])
    assert 160 < mirrored.sum() < 240


def test_shift_gives_every_window_of_the_padded_image_and_no_other():
    image = torch.randn(2, 4, 4)
    padded = F.pad(image, (1, 1, 1, 1))
    windows = [padded[:, y : y + 4, x : x + 4] for y, x in product(range(3), repeat=2)]
    shifted = shift(image.expand(200, -1, -1, -1), 1)
    assert torch.equal(shifted.unique(dim=0), torch.stack(windows).unique(dim=0))


@pytest.mark.parametrize(
    ("width", "height", "min_area"),
    [(4000, 3000, 0.08), (1000, 1000, 0.5), (900, 3000, 0.08), (6000, 600, 0.3)],
)
def test_crops_are_drawn_as_timm_draws_them(width, height, min_area):
    picture, draw = Image.new("1", (width, height)), RandomResizedCropAndInterpolation.get_params
    theirs = np.array([draw(picture, (min_area, 1), (3 / 4, 4 / 3)) for _ in range(DRAWS)]).T
    start, size = boxes = random_boxes(np.full(DRAWS, width / height), min_area)
    assert start.min() >= 0 and (start + size).max() <= 1
    ours = (boxes * np.array([height, width])[:, None]).reshape(4, -1).round()
    assert_alike(*([*box, box[2] * box[3], box[2] / box[3]] for box in (ours, theirs)))


@pytest.mark.parametrize("side", [7, 24, 70])
@pytest.mark.parametrize(("height", "width"), [(37, 50), (150, 131)])
def test_a_crop_has_pillows_pixels(side, height, width):
    images = torch.randint(256, (6, 2, height, width), dtype=torch.uint8)
    boxes = random_boxes(np.linspace(0.5, 2, 6), 0.08)
    crops = resized_crops(images, boxes, side)
    for image, crop, (start, size) in zip(images, crops, boxes.transpose(2, 0, 1), strict=True):
        box = tuple(np.concatenate([start[::-1], (start + size)[::-1]]) * ([width, height] * 2))
        for channel, ours in zip(image.float().numpy(), crop, strict=True):
            theirs = Image.fromarray(channel).resize((side, side), Image.Resampling.BICUBIC, box)
            np.testing.assert_allclose(ours, theirs, atol=0.01)


@pytest.mark.parametrize("size", [(32, 32), (6, 6)])
def test_erasing_is_drawn_as_timm_draws_it(size):
    images = torch.full((DRAWS, 2, *size), 100.0)
    ours = erase(images, 0.7)
    theirs = RandomErasing(0.7, mode="pixel", device="cpu")(images.clone())
    assert_alike(*(outline(each[:, 0] != 100) for each in (ours, theirs)))
    noise = ours[ours != 100]
    assert abs(noise.mean()) < 0.03 and abs(noise.std() - 1) < 0.03 and (images == 100).all()


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.8, 1.0), (0.2, 0.0), (0.0, 3.0)])
def test_mixing_is_drawn_as_timm_draws_it_for_each_image(mixup, cutmix):
    labels = torch.arange(DRAWS) % 2
    images = labels.float().view(-1, 1, 1, 1).repeat(1, 1, 24, 24)

    def measures(mixed, targets):
        foreign = (mixed - images).abs()[:, 0]
        shares = (targets[:, 1] - labels).abs(), foreign.amax((1, 2))
        return *(each.round(decimals=3) for each in shares), *outline(foreign > 0.999)

    timms = Mixup(mixup, cutmix, mode="elem", label_smoothing=0, num_classes=2)
    ours = mix(images, F.one_hot(labels).float(), mixup, cutmix)
    assert_alike(measures(*ours), measures(*timms(images.clone(), labels)))


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("alphas", [(5, 0), (0, 5), (1, 1)])
def test_mixed_labels_are_each_classs_share_of_the_pixels(alphas, count):
    targets = torch.eye(count)
    images = targets[:, :, None, None].repeat(1, 1, 16, 16)
    mixed, shares = mix(images, targets, *alphas)
    torch.testing.assert_close(mixed.mean((2, 3)), shares)
    assert count == 1 or shares.max() < 1

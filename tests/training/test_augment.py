from itertools import product

import pytest
import torch
import torch.nn.functional as F

from s4ext.training.augment import Augmentation, crop_and_resize, flip, shift
from s4ext.training.recipe import Recipe
from s4ext.training.seeding import seeded

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0):
        yield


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


def test_crops_stay_inside_the_image_and_keep_enough_of_it():
    side = 64
    ramp = (torch.arange(side) + 0.5) / side
    places = torch.stack(torch.meshgrid(ramp, ramp, indexing="ij"))
    crops = crop_and_resize(places.expand(200, -1, -1, -1), 0.25)
    # A crop that left the image would repeat its border, and so flatten the ramp there.
    steps_down, steps_across = crops[:, 0, 1:-1, 0].diff(), crops[:, 1, 0, 1:-1].diff()
    assert (steps_down.std(1) < 1e-5).all() and (steps_across.std(1) < 1e-5).all()
    height, width = side * steps_down.mean(1), side * steps_across.mean(1)
    assert 0.249 < (height * width).min() < 0.3 and 0.85 < (height * width).max() < 1.001
    assert (width / height).log().abs().max() < 0.29


@pytest.mark.parametrize("mixing", [{"mixup": 5.0}, {"cutmix": 5.0}])
def test_mixed_labels_are_each_classs_share_of_the_pixels(mixing):
    labels = torch.arange(4)
    images = F.one_hot(labels).float()[:, :, None, None].repeat(1, 1, 16, 16)
    original = images.clone()
    mixed, shares = Augmentation(Recipe(flip=False, **mixing), 4, CPU)(images, labels)
    torch.testing.assert_close(mixed.mean((2, 3)), shares)
    assert shares.max() < 1 and torch.equal(images, original)

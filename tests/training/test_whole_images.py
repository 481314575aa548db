"""Crops come from the whole original, whatever the network's preprocessing keeps of it."""

import numpy as np
import pytest
import torch
from PIL import Image

import s4ext
from tests.training.test_train import watch_calls

pytestmark = pytest.mark.filterwarnings("ignore:.*no labelled test split")
SIDE = 16


def picture(width, height, number):
    """Red rises from left to right and green from top to bottom. Blue tells the pictures apart."""
    x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    pixels = np.dstack([255 * x, 255 * y, np.full_like(x, 4 * number)])
    return Image.fromarray(pixels.round().astype(np.uint8))


def crops_of(data):
    """As the network is given them, from 0 to 1. Its preprocessing keeps only the centre."""
    family = s4ext.ViT(image_size=SIDE, patch_size=8, num_classes=2, head_dim=8)
    space = s4ext.SearchSpace(family, embed_dim=8, depth=1, num_heads=1, mlp_ratio=1)
    centre = s4ext.Preprocessing(SIDE, (0, 0, 0), (1, 1, 1), s4ext.Geometry("center", 0.8))
    supernet = s4ext.Supernet(space, centre)
    calls = watch_calls(supernet)
    s4ext.train(supernet, data, epochs=8, min_crop_area=0.08)
    return torch.cat([images for images, _ in calls])


def assert_reach_every_edge(crops):
    places = crops[:, :2].transpose(0, 1).flatten(1)
    assert (places.amin(1) < 0.03).all() and (places.amax(1) > 0.97).all()


def test_crops_of_files_reach_every_edge_and_keep_each_originals_proportions(tmp_path):
    sizes = [(120, 60), (40, 100)]
    for number in range(60):
        path = tmp_path / "ab"[number // 30] / f"{number}.png"
        path.parent.mkdir(exist_ok=True)
        picture(*sizes[number % 2], number).save(path)
    crops = crops_of(s4ext.load_data(tmp_path, image_size=SIDE).train)
    assert_reach_every_edge(crops)

    numbers = (crops[:, 2].mean((1, 2)) * 255 / 4).round().long()
    width, height = torch.tensor(sizes)[numbers % 2].T
    across = (crops[:, 0, 0, -3] - crops[:, 0, 0, 2]) * width
    down = (crops[:, 1, -3, 0] - crops[:, 1, 2, 0]) * height
    assert 0.7 < (across / down).min() < 0.8 and 1.25 < (across / down).max() < 1.43


def test_crops_of_a_datasets_pictures_reach_every_edge():
    assert_reach_every_edge(crops_of([(picture(120, 60, n), n % 2) for n in range(40)]))


def test_crops_hold_detail_that_the_networks_own_size_would_lose(tmp_path):
    stripes = np.tile(np.repeat([0, 255], 4), 12).astype(np.uint8)
    for number in range(30):
        pixels = np.array(picture(96, 96, number))
        pixels[..., 0] = stripes
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    split = s4ext.load_data(tmp_path, image_size=SIDE).train
    contrast = crops_of(split)[:, 0].std((1, 2))
    assert contrast.max() > 2 * (split.images[:, 0, :, 2:-2] / 255).std()

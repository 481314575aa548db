"""Training on a frozen front end."""

# ruff: noqa: F811

import pytest
import torch

import s4ext
from s4ext.data.source import TensorSource
from s4ext.evaluation.features import keeping_features
from s4ext.training.recipe import Recipe
from tests.families.ladders import (  # noqa: F401
    backbone,
    backbone_images,
    labelled_pixels,
    small_ladder,
)
from tests.targets import needs_gpu


def weights(network):
    return torch.nn.utils.parameters_to_vector(network.parameters())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_adapter_learns_and_the_backbone_stays(backbone, device, flip, precision):
    pixels, labels = labelled_pixels(64)
    labels %= 3
    pixels = pixels // 2 + 100 * (torch.arange(3) == labels[:, None]).byte()[..., None, None]
    torch.manual_seed(0)
    supernet = s4ext.Supernet(small_ladder(backbone).space).to(device)
    features = supernet.first_input(pixels[:2].to(device), torch.float32)
    settings = {"epochs": 10, "batch_size": 16, "lr": 0.01, "drop_path": 0.1}
    s4ext.train(supernet, (pixels, labels), flip=flip, precision=precision, **settings)
    evaluator = s4ext.Evaluator(supernet, backend="torch")
    assert evaluator.accuracy(supernet.space.sample(5, seed=0), (pixels, labels)).min() > 0.9
    assert torch.equal(supernet.train().first_input(pixels[:2].to(device), torch.float32), features)


@pytest.mark.parametrize(
    "augmentation",
    [
        {},
        {"flip": True},
        {"shift": 0.2},
        {"min_crop_area": 0.5},
        {"rand_augment": 5},
        {"mixup": 1},
        {"cutmix": 1},
        {"erasing": 0.5},
    ],
)
def test_only_augmentation_runs_the_backbone_again(backbone, backbone_images, augmentation):
    settings = {"epochs": 2, "batch_size": 4, "sampling": "sandwich", "flip": False}
    s4ext.train(small_ladder(backbone), labelled_pixels(4), **settings | augmentation)
    assert sum(backbone_images) == (8 if augmentation else 4)


def test_cached_features_train_as_the_images_do(backbone, monkeypatch):
    def losses():
        settings = {"epochs": 3, "batch_size": 4, "flip": False, "precision": "fp32"}
        curve = s4ext.train(small_ladder(backbone), labelled_pixels(10), **settings)
        return [epoch.loss for epoch in curve]

    cached = losses()
    monkeypatch.setattr(Recipe, "augments", True)
    assert losses() == pytest.approx(cached, abs=1e-4)


def test_kept_features_serve_the_next_training_alike(backbone, backbone_images):
    source, networks = TensorSource(*labelled_pixels(8)), [small_ladder(backbone) for _ in range(2)]
    with keeping_features():
        for network in networks:
            s4ext.train(network, source, epochs=1, batch_size=4, flip=False)
    assert backbone_images == [8]
    assert torch.equal(*map(weights, networks))


def test_a_pixel_that_is_not_finite_is_named(backbone):
    images = torch.zeros(4, 3, 16, 16)
    images[2, 1, 15, 15] = torch.nan
    with pytest.raises(s4ext.S4Error, match="images hold NaN"):
        s4ext.train(small_ladder(backbone), (images, torch.arange(4)), epochs=2, flip=False)

import pytest
import torch

from s4ext import Supernet
from s4ext.pretrained.synthetic import synthetic_images
from tests.pretrained.originals import timm_vit


@pytest.mark.parametrize(("channels", "side"), [(1, 2), (3, 17), (5, 32)])
def test_the_pictures_are_always_the_same_and_leave_the_global_generator(channels, side):
    state = torch.get_rng_state()
    images = synthetic_images(8, channels, side)
    assert images.shape == (8, channels, side, side) and images.dtype == torch.uint8
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(images[:7], synthetic_images(7, channels, side))


def test_the_pictures_vary_in_brightness_and_sharpness():
    images = synthetic_images(28, 3, 48).float().flatten(1, 2)
    brightness, edges = images.mean((1, 2)), images.diff().abs().mean((1, 2))
    assert brightness.max() - brightness.min() > 80 and edges.max() > 4 * edges.min()


@pytest.mark.parametrize(("count", "ridge"), [(0, 0.15), (8, 0.075), (16, 0.001)])
def test_the_ridge_grows_with_the_share_of_synthetic_pictures(count, ridge):
    """Among copies of one channel, only the ridge tells a variance from a covariance."""
    model = timm_vit()
    with torch.no_grad():
        for tensor in model.blocks[0].mlp.fc1.parameters():
            tensor[1:] = tensor[0]
    images = synthetic_images(count, 3, 16) if count else None
    factor = Supernet.from_pretrained(model, images=images).get_buffer("blocks.0.mlp.fc2.factor")
    assert float(factor[0, 0] / factor[1, 0]) - 1 == pytest.approx(ridge, rel=0.01)

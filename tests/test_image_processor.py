from types import SimpleNamespace

import numpy as np
import pytest

from s4ext.image_processor import processor_statistics


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"image_mean": 0.4, "image_std": 0.2},
        {"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 3], "rescale_factor": 1 / 128},
        {"image_mean": [100, 110, 120], "image_std": [50, 60, 70], "do_rescale": False},
        {"do_normalize": False},
    ],
)
def test_pixels_are_normalised_as_transformers_does_it(settings):
    transformers = pytest.importorskip("transformers")
    picture = np.random.default_rng(0).integers(256, size=(5, 5, 3), dtype=np.uint8)
    processor = transformers.ViTImageProcessor(do_resize=False, **settings)
    theirs = processor(picture, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0)
    mean, std = processor_statistics(settings, SimpleNamespace(model_type="vit", num_channels=3))
    assert len(mean) == len(std) == 3
    np.testing.assert_allclose((picture / 255 - mean) / std, theirs, atol=1e-5)

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.stats import ks_2samp
from timm.data import auto_augment

from s4ext.training.rand_augment import (
    OPERATIONS,
    apply_operation,
    rand_augment,
    rand_augment_floats,
)

FILL = (124, 116, 104)
IN_TIMM = {
    "auto_contrast": "AutoContrast",
    "equalize": "Equalize",
    "invert": "Invert",
    "posterize": "PosterizeIncreasing",
    "solarize": "SolarizeIncreasing",
    "solarize_add": "SolarizeAdd",
    "colour": "ColorIncreasing",
    "contrast": "ContrastIncreasing",
    "brightness": "BrightnessIncreasing",
    "sharpness": "SharpnessIncreasing",
    "rotate": "Rotate",
    "shear_x": "ShearX",
    "shear_y": "ShearY",
    "translate_x": "TranslateXRel",
    "translate_y": "TranslateYRel",
}
WARPS = OPERATIONS[-5:]
# In levels. Pillow truncates inexact floats, and its warps use a slightly sharper cubic.
TOLERANCE = dict.fromkeys(OPERATIONS, 1) | dict.fromkeys(WARPS, 3)
TOLERANCE |= dict.fromkeys(["equalize", "invert", "posterize", "solarize", "solarize_add"], 0)


def blobs(count, channels=3, size=(32, 41)):
    coarse = 40 + 170 * torch.rand(count, channels, 3, 4)
    return F.interpolate(coarse, size, mode="bicubic").clamp(0, 255).byte()


def fill(channels=3):
    return torch.tensor(FILL[:channels]).float()[:, None, None]


def through_pillow(transform, image):
    picture = Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
    return torch.from_numpy(np.atleast_3d(np.array(transform(picture)))).permute(2, 0, 1)


def timms(channels=3):
    options = {"img_mean": FILL[:channels], "interpolation": Image.Resampling.BICUBIC}
    return auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1", options)


def test_the_operations_are_timms():
    assert sorted(IN_TIMM[name] for name in OPERATIONS) == sorted(op.name for op in timms().ops)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_gives_pillows_pixels(name, channels, monkeypatch):
    strengths = torch.tensor([0.93, -0.87, 1, -1, 0.31, -0.52, 0, 0.89])
    images = blobs(len(strengths), channels)
    if name not in WARPS:
        images[::2] = torch.randint_like(images[::2], 256)
        images[-1] = 77
    ours = apply_operation(name, images, strengths, fill(channels))

    (operation,) = (op for op in timms(channels).ops if op.name == IN_TIMM[name])
    operation.prob, operation.magnitude_std = 1, 0
    for image, strength, result in zip(images, strengths.tolist(), ours, strict=True):
        operation.magnitude = 10 * abs(strength)
        monkeypatch.setattr(auto_augment, "_randomly_negate", float(np.sign(strength)).__mul__)
        wrong = (result.int() - through_pillow(operation, image)).abs() > TOLERANCE[name]
        # A pixel whose centre lands on the very edge may round to either side of it.
        assert wrong.float().mean() <= (0.003 if name in WARPS else 0), strength


def test_each_image_of_a_batch_is_changed_as_timm_would_change_it():
    (image,) = blobs(1, size=(20, 20))
    batch, transform = image.expand(3000, -1, -1, -1), timms()
    ours = rand_augment(batch, 9, fill())
    theirs = torch.stack([through_pillow(transform, each) for each in batch])

    def features(results):
        pixels = results.float()
        is_fill = (pixels == fill()).all(1).float()
        change = (pixels - image).abs()
        measures = pixels, change, 100 * is_fill, 100 * is_fill[:, :10], pixels.diff().abs()
        return [each.flatten(1).mean(1).round() for each in measures]

    for one, other in zip(features(ours), features(theirs), strict=True):
        assert ks_2samp(one, other).statistic < 0.045
    assert 0.22 < (ours == image).flatten(1).all(1).float().mean() < 0.28


def test_floats_are_changed_as_their_pixels_would_be():
    images = blobs(60)
    images[0, :, 0, :2] = torch.tensor([0, 255], dtype=torch.uint8)
    std = torch.tensor([58.0, 20, 130])[:, None, None]
    np.random.seed(1)
    expected = rand_augment(images, 9, fill())
    np.random.seed(1)
    found = rand_augment_floats((images - fill()) / std, 9) * std + fill()
    assert (found - expected).abs().max() < 1.01 and not torch.equal(expected, images)

"""The ladder decoder's function, sizes and refusals."""

import os

import pytest
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

import s4ext
from s4ext.families.ladder import LadderDecoder
from s4ext.steps.front_end import Features
from tests.families import backbones
from tests.families.ladders import (
    backbone,  # noqa: F401
    labelled_pixels,
    layer_outputs,
    small_ladder,
    written_out,
)
from tests.networks import random_images

DEEP = s4ext.Subnet(embed_dim=40, depth=3, mlp_ratio=[1, 3.3, 1])


def assert_is_written_out(supernet, images, outputs):
    for subnet in [DEEP, *supernet.space.sample(3, seed=0)]:
        expected = written_out(supernet.extract(subnet), outputs)
        torch.testing.assert_close(supernet(images, subnet).double(), expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    "options", [{}, {"reg_tokens": 2}, {"class_token": False, "global_pool": "avg"}]
)
def test_blocks_read_a_timm_backbones_layers_from_the_end(tmp_path, options):
    supernet = small_ladder(backbones.tiny_backbone(tmp_path, **options))
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).double().eval()
    images = random_images(supernet.family, 3)
    outputs = layer_outputs(model.blocks, lambda: model(images.double()))
    assert_is_written_out(supernet, images, outputs)


@pytest.mark.parametrize("size", [None, 24])
def test_blocks_read_clips_layers_from_the_end(tmp_path, size):
    transformers = pytest.importorskip("transformers")
    supernet = small_ladder(backbones.tiny_clip(tmp_path), image_size=size)
    vision = transformers.CLIPModel.from_pretrained(tmp_path).double().eval().vision_model
    images = random_images(supernet.family, 3)
    outputs = layer_outputs(
        vision.encoder.layers, lambda: vision(images.double(), interpolate_pos_encoding=bool(size))
    )
    assert_is_written_out(supernet, images, outputs)


@pytest.mark.skipif(os.environ.get("S4EXT_TEST_DOWNLOADS") != "1", reason="downloads a model")
def test_dinov2_from_the_hub():
    transformers = pytest.importorskip("transformers")
    supernet = small_ladder("facebook/dinov2-small")
    imagenet = s4ext.Preprocessing(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert supernet.preprocessing == imagenet
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").double().eval()
    images = imagenet(labelled_pixels(1)[0])
    outputs = layer_outputs(model.encoder.layer, lambda: model(images.double()))
    expected = written_out(supernet.extract(DEEP), outputs)
    torch.testing.assert_close(supernet(images, DEEP).double(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("make", [backbones.tiny_backbone, backbones.tiny_clip])
def test_pixels_get_the_backbones_own_preprocessing(tmp_path, make):
    supernet, (pixels, _) = small_ladder(make(tmp_path)), labelled_pixels(2)
    mean, std = (torch.tensor(each)[:, None, None] for each in (backbones.MEAN, backbones.STD))
    expected = supernet((supernet.preprocessing.fitted(pixels) / 255 - mean) / std, DEEP)
    torch.testing.assert_close(supernet(pixels, DEEP), expected, rtol=0, atol=5e-5)
    assert supernet(pixels[:0], DEEP).shape == (0, 7)


def test_the_default_is_clip_and_is_counted_without_the_network():
    family = LadderDecoder(num_classes=100)
    assert family.image_size == 224
    assert family.preprocessing()[0] == pytest.approx((0.48145466, 0.4578275, 0.40821073))
    d, b, subnet = 256, 3.5, s4ext.Subnet(embed_dim=256, depth=4, mlp_ratio=3.5)
    ends = 2 * d + 100 * (d + 1)
    block = (2 + 2 * b) * d**2 + (9 + b) * d + 2 * 768 * (d + 1)
    assert family.count_params(subnet) == d + 4 * block + ends
    equation_10 = 24 * d + 4 * (b * d**2 + 8 * d**2 + 7 * d + 6 * d) + ends
    assert family.count_params(subnet, formula="paper") == equation_10


def test_counts_are_those_of_the_extracted_adapter(backbone):  # noqa: F811
    supernet = small_ladder(backbone)
    family, subnets = supernet.family, supernet.space.sample(8, seed=0)
    features = Features(supernet.front_end(random_images(family, 1)))
    counts = zip(subnets, family.count_params(subnets), family.count_macs(subnets), strict=True)
    for subnet, params, macs in counts:
        model = supernet.extract(subnet)
        assert sum(parameter.numel() for parameter in model.parameters()) == params
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # noqa: SIM117
            with FlopCounterMode(display=False) as counter:
                model(features)
        assert counter.get_total_flops() == 2 * macs


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"embed_dim": [64, 100]}, "embed_dim 100: use 96 or 128$"),
        ({"embed_dim": [8]}, "embed_dim 8: use 32$"),
        ({"depth": [4, 5]}, "has 4: use 4 or less"),
        ({"mlp_ratio": [0.01]}, "no hidden channel"),
    ],
)
def test_a_space_that_cannot_be_built_is_refused(backbone, choices, message):  # noqa: F811
    legal = {"embed_dim": [64], "depth": [4], "mlp_ratio": [1]}
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.SearchSpace(LadderDecoder(backbone=backbone), **legal | choices)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "no_such_vit"}, "unknown backbone 'no_such_vit'"),
        ({"backbone": "./no-such-folder"}, "there is no folder"),
        ({"backbone": "resnet18"}, "resnet18 is no ViT"),
        ({"backbone": "swin_tiny_patch4_window7_224"}, "is no ViT"),
        ({"backbone": ""}, "a model's name or a folder"),
        ({"backbone": None}, "a model's name or a folder"),
        ({"image_size": 100}, "use 96 or 112"),
        ({"head_dim": 256}, "at most 128"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(s4ext.S4Error, match=message):
        LadderDecoder(**options)

import json
import os

import pytest
import timm
import torch
from timm.models import save_for_hf
from timm.models.vision_transformer import checkpoint_filter_fn

import s4ext
from s4ext import Pretrained, S4Error, Supernet
from tests.networks import random_images, randomise
from tests.pretrained.originals import (
    CLASSES,
    HF_SWIN,
    assert_largest_is,
    timm_vit,
    transformers_model,
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init_values": 0.1, "no_embed_class": True},
        {"qkv_bias": False, "proj_bias": False, "pos_embed": "none"},
        {"global_pool": "avg", "fc_norm": False},
        {"fc_norm": True, "in_chans": 1, "mlp_ratio": 2.7},
        {"norm_layer": lambda width, **_: torch.nn.LayerNorm(width, eps=0.1)},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_largest_subnet_is_timms_model(options):
    model = timm_vit(**options)
    assert_largest_is(model, Supernet.from_pretrained(model, depth=[1, 2], num_heads=[2, 4]))


@pytest.mark.parametrize("options", [{}, {"qkv_bias": False, "layer_norm_eps": 0.1}])
def test_the_largest_subnet_is_the_model_of_transformers(options):
    model = transformers_model(**options)
    supernet = Supernet.from_pretrained(model, mlp_ratio=[1, 2.5])
    assert_largest_is(model, supernet)
    assert supernet.family.norm_eps == options.get("layer_norm_eps", 1e-12)
    assert supernet.class_names == tuple(CLASSES)


@pytest.mark.parametrize("name", ["ViTModel", "Dinov2Model"])
def test_a_backbone_gets_a_new_head(name, tmp_path):
    model = transformers_model(name)
    model.save_pretrained(tmp_path)
    with pytest.warns(s4ext.S4Warning, match="no image processor"):
        pretrained = Pretrained(tmp_path)
    with pytest.raises(S4Error, match="no classifier: give num_classes"):
        pretrained.family()
    space = pretrained.space(num_classes=3)
    torch.manual_seed(0)
    head = pretrained.supernet(space, order=False).head
    torch.manual_seed(0)
    supernet = pretrained.supernet(space)
    assert_largest_is(lambda x: model(x)[0][:, 0] @ head.weight.T + head.bias, supernet)


@pytest.mark.parametrize(
    ("settings", "mean", "std"),
    [
        ({}, (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)),
        ({"do_normalize": False}, (0, 0, 0), (1, 1, 1)),
        ({"rescale_factor": 2 / 255}, (0.05, 0.1, 0.15), (0.2, 0.25, 0.3)),
    ],
)
def test_a_folder_of_transformers_brings_its_preprocessing(tmp_path, settings, mean, std):
    model = transformers_model()
    model.save_pretrained(tmp_path)
    settings = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6], **settings}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    Supernet.from_pretrained(str(tmp_path)).save(tmp_path / "ours")
    supernet = Supernet.load(tmp_path / "ours")
    assert_largest_is(model, supernet)
    assert supernet.preprocessing.mean + supernet.preprocessing.std == pytest.approx(mean + std)
    assert supernet.class_names == tuple(CLASSES)


def test_a_folder_of_timm_brings_its_preprocessing_and_imagenets_names(tmp_path):
    model = randomise(timm.create_model("test_vit")).eval()
    save_for_hf(model, tmp_path, safe_serialization=True)
    supernet = Supernet.from_pretrained(tmp_path)
    assert_largest_is(model, supernet)
    geometry = s4ext.Geometry("center", 0.95)
    assert supernet.preprocessing == s4ext.Preprocessing(160, (0.5,) * 3, (0.5,) * 3, geometry)
    assert supernet.class_names[340] == "zebra"


def test_the_position_grid_follows_the_image_size_as_in_timm():
    model, larger = timm_vit(), timm_vit(img_size=28)
    larger.load_state_dict(checkpoint_filter_fn(model.state_dict(), larger))
    supernet = Supernet.from_pretrained(model, image_size=28)
    assert_largest_is(larger, supernet)
    assert supernet.preprocessing.image_size == 28


@pytest.mark.parametrize("size", [8, 28])
def test_the_position_grid_follows_the_image_size_as_in_transformers(size):
    model = transformers_model()
    supernet = Supernet.from_pretrained(model, image_size=size, order=False)
    assert_largest_is(lambda images: model(images, interpolate_pos_encoding=True), supernet)


def weakened(model, layers):
    """Scale down the outputs of the first half of the heads and channels."""
    with torch.no_grad():
        for block in model.blocks:
            for layer in layers(block):
                layer.weight[:, : layer.in_features // 2] *= 1e-3
    return model


def error_of_half(model, **options):
    supernet = Supernet.from_pretrained(model, num_heads=[2, 4], mlp_ratio=[2, 4], **options)
    assert_largest_is(model, supernet)
    images = random_images(supernet.family, 8, seed=1)
    return (supernet(images, supernet.space.smallest) - model(images)).abs().max()


def test_ordering_keeps_the_units_that_matter():
    model = weakened(timm_vit(), lambda block: (block.attn.proj, block.mlp.fc2))
    pixels = torch.randint(256, (40, 3, 20, 20), generator=torch.Generator().manual_seed(0)).byte()
    assert error_of_half(model, order=False) > 0.5
    assert error_of_half(model) < 0.02
    assert error_of_half(model, images=pixels[:8]) < 0.02
    with torch.inference_mode():
        assert error_of_half(model, images=(pixels, torch.arange(40))) < 0.02


def test_ordering_drops_channels_that_have_large_weights_but_never_fire():
    model = weakened(timm_vit(), lambda block: [block.attn.proj])
    with torch.no_grad():
        for block in model.blocks:
            block.mlp.fc1.weight[:64] = 3 / model.embed_dim**0.5 / block.norm2.weight
            block.mlp.fc1.bias[:64] = -10 - block.mlp.fc1.weight[:64] @ block.norm2.bias
    assert error_of_half(model) < 0.02


def test_a_head_that_is_left_out_keeps_its_mean():
    model = weakened(timm_vit(), lambda block: [block.mlp.fc2])
    with torch.no_grad():
        for block in model.blocks:
            # The values of the last two heads are constants.
            block.attn.qkv.weight[-16:] = 0
    assert error_of_half(model) < 0.02


def test_the_given_images_decide_the_order():
    model, images = timm_vit(), torch.randn(2, 4, 3, 16, 16, generator=torch.manual_seed(0))
    first, again, other = (
        Supernet.from_pretrained(model, images=images[i]).get_parameter("blocks.0.mlp.fc1.bias")
        for i in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    for wrong, message in ((images[0, :0], "at least one image"), (images[0, :, :2], "shape")):
        with pytest.raises(S4Error, match=message):
            Supernet.from_pretrained(model, images=wrong)


def distance(supernet, subnet, model):
    images = random_images(supernet.family, 32, seed=1)
    outputs = model(images)
    return (supernet(images, subnet) - getattr(outputs, "logits", outputs)).square().mean()


@pytest.mark.parametrize(
    ("build", "choices"),
    [
        (timm_vit, {"embed_dim": [27, 32], "mlp_ratio": [2.3, 4]}),
        (timm_vit, {"num_heads": [[0, 4], [3, 4]], "mlp_channels": [[50, 128], [0, 128]]}),
        (lambda: timm_vit(global_pool="map"), {"num_heads": [2, 4], "mlp_ratio": [2, 4]}),
        (
            lambda: transformers_model("SwinForImageClassification", **HF_SWIN),
            {"mlp_ratio": [2, 4]},
        ),
        (
            lambda: transformers_model("SwinForImageClassification", **HF_SWIN),
            {"depth": [3], "num_heads": [[n - 1, n] for n in (1, 1, 2, 2, 2, 2, 4, 4)]},
        ),
    ],
    ids=["width", "blocks", "pool", "swin", "swin-heads"],
)
def test_refitted_subnets_are_closer_to_the_original_than_slices(build, choices, tmp_path):
    model = build()
    pretrained = Pretrained(model)
    space = pretrained.space(**choices)
    pretrained.supernet(space, images=random_images(space.family, 32)).save(tmp_path)
    refitted, sliced = Supernet.load(tmp_path), pretrained.supernet(space, order=False)
    for supernet in (refitted, sliced):
        assert_largest_is(model, supernet)
        assert supernet.space.to_dict() == space.to_dict()
    ours, plain = (distance(each, space.smallest, model) for each in (refitted, sliced))
    assert ours < 0.7 * plain
    extracted = refitted.extract(space.smallest)
    assert extracted.family == space.family
    assert distance(refitted, space.smallest, extracted) < 1e-9


def test_a_smaller_space_holds_the_same_subnets():
    pretrained = Pretrained(timm_vit())
    small = pretrained.space(embed_dim=[20, 25], depth=1, num_heads=[1, 3], mlp_ratio=[1, 2])
    large = pretrained.space(embed_dim=[20, 25, 32], depth=[1, 2])
    small, large = map(pretrained.supernet, (small, large))
    for subnet in small.space.all_subnets():
        assert distance(small, subnet, large.extract(subnet)) < 1e-5


@pytest.mark.parametrize(("widths", "tolerance"), [([32], 1e-9), ([24, 32], 1e-2)])
def test_a_larger_supernet_that_starts_warm_computes_the_trained_subnets(widths, tolerance):
    pretrained = Pretrained(timm_vit())
    before = pretrained.supernet(pretrained.space(embed_dim=widths[0], num_heads=2, mlp_ratio=1))
    subnet, untrained = before.space.largest, before.extract(before.space.largest)
    s4ext.train(before, (random_images(before.family, 8), torch.arange(8) % 5), epochs=4, lr=3e-3)
    after = pretrained.supernet(pretrained.space(embed_dim=widths))
    after.copy_overlap_from(before)
    change = distance(before, subnet, untrained)
    assert distance(after, subnet, before.extract(subnet)) < tolerance * change


def test_a_swins_space_stays_within_each_block():
    pretrained = Pretrained(transformers_model("SwinForImageClassification", **HF_SWIN))
    space = pretrained.space(depth=[1, 2], mlp_channels=[16, 32])
    assert space.largest.num_heads == (1, 1, 2, 2, 2, 4, 4)
    with pytest.raises(S4Error, match=r"2 in layers.0.blocks.0.attn is past the 1 of"):
        pretrained.space(num_heads=2)
    narrow = pretrained.space(embed_dim=[4, 8])
    with pytest.raises(S4Error, match="refitted at its own embed_dim, 8"):
        pretrained.supernet(narrow)
    assert pretrained.supernet(narrow, order=False).space == narrow


def test_the_original_and_its_supernets_share_nothing():
    model = timm_vit(init_values=0.1)
    pretrained = Pretrained(model)
    randomise(pretrained.supernet(pretrained.space(), order=False), seed=1)
    torch.testing.assert_close(model.state_dict(), timm_vit(init_values=0.1).state_dict())
    randomise(model, seed=1)
    assert_largest_is(timm_vit(init_values=0.1), pretrained.supernet(pretrained.space()))


def test_a_space_stays_within_the_weights():
    pretrained = Pretrained(timm_vit())
    assert pretrained.limits == {"embed_dim": 32, "depth": 2, "num_heads": 4, "mlp_ratio": 4}
    space = pretrained.space(num_heads=[1, 2], mlp_ratio=[3, 4])

    def fit(space):
        return lambda subnets: pretrained.supernet(space).family.count_params(subnets)

    grown = s4ext.explore(space, s4ext.Budget(), fit, iterations=5, samples=4, survey=0).space
    assert (grown.choices["num_heads"], grown.choices["mlp_ratio"]) == ((3, 4), (3, 4))
    for name, limit in pretrained.limits.items():
        choices = pretrained.limits | {name: limit + 1}
        with pytest.raises(S4Error, match=f"{name} {limit + 1} is past the {limit} of"):
            pretrained.supernet(s4ext.SearchSpace(pretrained.family(), **choices))
    with pytest.raises(S4Error, match="depth 3 is past the 2"):
        Supernet.from_pretrained(timm_vit(), depth=[2, 3])
    with pytest.raises(S4Error, match=r"patch_size=4, but the space's family has 16"):
        pretrained.supernet(s4ext.SearchSpace(s4ext.ViT(), **pretrained.limits))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18", "resnet18 is a ResNet"),
        ("vit_of_no_kind", "cannot load vit_of_no_kind"),
        ("./absent", "there is no folder"),
        (None, "a name, a folder or a module"),
    ],
)
def test_other_things_are_refused(name, message):
    with pytest.raises(S4Error, match=message):
        Pretrained(name)


@pytest.mark.skipif(os.environ.get("S4EXT_TEST_DOWNLOADS") != "1", reason="downloads 350 MB")
def test_the_largest_subnet_is_googles_vit():
    name, transformers = "google/vit-base-patch16-224", pytest.importorskip("transformers")
    supernet = Supernet.from_pretrained(name, depth=[10, 11, 12], num_heads=[8, 10, 12])
    assert_largest_is(transformers.ViTForImageClassification.from_pretrained(name), supernet)
    assert supernet.class_names[340] == "zebra"

import pickle

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import s4ext
from s4ext.families import Family
from tests.networks import VARIANTS, random_images, small_supernet

AUTOFORMER_S = s4ext.Subnet(
    embed_dim=384,
    depth=13,
    num_heads=[6, 6, 5, 7, 5, 5, 5, 6, 6, 7, 7, 6, 7],
    mlp_ratio=[3, 3.5, 3, 3.5, 4, 4, 4, 4, 4, 4, 4, 3.5, 4],
)


def test_published_counts():
    timm_small = s4ext.Subnet(embed_dim=384, depth=12, num_heads=6, mlp_ratio=4)
    assert s4ext.ViT(num_classes=1000).count_params([timm_small]).tolist() == [22_050_664]
    autoformer = s4ext.ViT(num_classes=1000, relative_position=True, pool="mean")
    assert autoformer.count_params([AUTOFORMER_S]).tolist() == [22_891_432]
    assert autoformer.count_params([AUTOFORMER_S], formula="paper").tolist() == [23_131_048]


@pytest.mark.parametrize("options", VARIANTS)
def test_count_params_is_the_numel_of_the_extracted_model(options):
    supernet = small_supernet(**options)
    subnets = supernet.space.sample(20, seed=1)
    numel = [sum(p.numel() for p in supernet.extract(s).parameters()) for s in subnets]
    assert supernet.family.count_params(subnets).tolist() == numel


def as_timm(model):
    """timm's ViT with the weights of a uniform model whose heads fill its width."""
    family, subnet = model.family, model.subnet
    heads = subnet.num_heads[0]
    twin = VisionTransformer(
        img_size=family.image_size,
        patch_size=family.patch_size,
        num_classes=family.num_classes,
        embed_dim=subnet.embed_dim,
        depth=subnet.depth,
        num_heads=heads,
        mlp_ratio=subnet.mlp_ratio[0],
        global_pool="token" if family.pool == "cls" else "avg",
        fc_norm=False,
    )
    weights = {
        name: value.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        if ".qkv." in name
        else value
        for name, value in model.state_dict().items()
    }
    twin.load_state_dict(weights)
    return twin.eval()


@pytest.mark.parametrize("pool", ["cls", "mean"])
def test_a_subnet_is_timms_vit(pool):
    supernet = small_supernet(head_dim=12, pool=pool)
    subnet = s4ext.Subnet(embed_dim=24, depth=2, num_heads=2, mlp_ratio=3.5)
    twin = as_timm(supernet.extract(subnet)).double()
    images = random_images(supernet.family, 3).double()
    torch.testing.assert_close(supernet.double()(images, subnet), twin(images), rtol=0, atol=1e-12)


def test_count_macs_is_what_torch_counts_in_timms_vit():
    supernet = small_supernet(head_dim=12)
    subnet = s4ext.Subnet(embed_dim=24, depth=3, num_heads=2, mlp_ratio=3.5)
    twin = as_timm(supernet.extract(subnet))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        twin(random_images(supernet.family, 1))
    assert 2 * supernet.family.count_macs([subnet])[0] == counter.get_total_flops()


def test_hidden_width_is_the_exact_floor():
    # In floating point, 100 * 0.29 is just under 29.
    model = s4ext.Model(s4ext.ViT(image_size=16), s4ext.Subnet(100, 1, 1, 0.29))
    assert model.state_dict()["blocks.0.mlp.fc1.weight"].shape == (29, 100)


def test_a_family_is_a_value():
    family = s4ext.ViT(image_size=32, patch_size=8, relative_position=True)
    for copy in (pickle.loads(pickle.dumps(family)), Family.from_dict(family.to_dict())):
        assert (copy, hash(copy)) == (family, hash(family))
    assert family != s4ext.ViT(image_size=32, patch_size=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": 30}, "patch_size 16 does not divide image_size 30"),
        ({"head_dim": 129}, "129"),
        ({"num_classes": 0}, "num_classes.*0"),
        ({"patch_size": 16.0}, "patch_size.*16.0"),
        ({"pool": "max"}, "max"),
        ({"relative_position": "no"}, "'no'"),
        ({"moving_qkv_bias": 1}, "moving_qkv_bias.*1"),
        ({"norm_eps": -1.0}, "-1.0"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.ViT(**options)

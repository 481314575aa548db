import pickle

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import s4ext
from s4ext.families import Family
from tests.evaluation.test_logits import assert_matches_pytorch, native_evaluator
from tests.evaluation.test_program import both_walks
from tests.networks import VARIANTS, random_images, small_supernet
from tests.reference import assert_same_bits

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


# Between them, every option. tests/pretrained compares them with the libraries' own models.
OPTIONS = {
    "clip": {"pre_norm": True, "activation": "quick_gelu", "outputs_features": True}
    | {"feature_head": True},
    "siglip": {"prefix_tokens": 0, "pool": "attention", "pool_channels": 20}
    | {"activation": "gelu_tanh", "outputs_features": True, "num_classes": 24},
    "dinov2": {"prefix_tokens": 3, "pool": "cls_mean", "gated": True, "activation": "silu"}
    | {"refit": True},
    "deit": {"prefix_tokens": 2, "pool": "cls_dist", "qk_norm": True},
    "mae": {"pool": "mean", "fc_norm": True, "outputs_features": True, "num_classes": 24},
    "no norm": {"final_norm": False, "pool": "attention", "pool_channels": 8},
}


def with_options(name):
    widths = 24 if "num_classes" in OPTIONS[name] else [16, 24]
    choices = {"embed_dim": widths, "depth": 2, "num_heads": [0, 1, 3], "mlp_channels": [0, 9, 40]}
    supernet = small_supernet(choices, by_channels=True, **OPTIONS[name])
    return supernet, supernet.space.sample(6, seed=0)


@pytest.mark.parametrize("name", OPTIONS)
def test_options_meet_the_tolerance_and_keep_their_bits(target, name):
    supernet, subnets = with_options(name)
    images = random_images(supernet.family, 2)
    logits = native_evaluator(target, supernet).logits(subnets, images)
    assert_matches_pytorch(logits, supernet, subnets, images, target.dtype)
    alone = native_evaluator(target, supernet, share=False).logits(subnets[:2], images[1:])
    assert_same_bits(alone, logits[:2, 1:])


@pytest.mark.parametrize("name", OPTIONS)
def test_options_run_in_cpp_and_are_counted(name):
    supernet, subnets = with_options(name)
    assert_same_bits(*both_walks(supernet, subnets, 3))
    family, image = supernet.family, random_images(supernet.family, 1)
    # The stem also multiplies the zeros that stand for the learned tokens.
    idle = family.prefix_tokens * family.in_chans * family.patch_size**2
    for subnet in subnets[:3]:
        model = supernet.extract(subnet)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            logits = model(image)
        torch.testing.assert_close(logits, supernet(image, subnet))
        macs = family.count_macs(subnet) + idle * subnet.embed_dim
        assert counter.get_total_flops() == 2 * macs
        assert sum(each.numel() for each in model.parameters()) == family.count_params(subnet)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs_features": True}, "its 20 channels, but num_classes is 7"),
        ({"pool": "attention", "pool_channels": 8}, "use 16 or 24"),
    ],
)
def test_a_width_that_the_options_rule_out_is_refused(options, message):
    with pytest.raises(s4ext.S4Error, match=message):
        small_supernet({"embed_dim": 20, "depth": 1, "num_heads": 1, "mlp_ratio": 1}, **options)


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
        ({"activation": "relu"}, "gelu_tanh.*not 'relu'"),
        ({"prefix_tokens": -1}, "prefix_tokens.*-1"),
        ({"prefix_tokens": 0}, "pool='cls' needs prefix_tokens=1"),
        ({"pool": "cls_dist"}, "needs prefix_tokens=2"),
        ({"pool": "cls_mean", "outputs_features": True}, "feature_head"),
        ({"pool": "attention"}, "pool_channels.*None"),
        ({"pool_channels": 8}, "needs pool='attention'"),
        ({"fc_norm": True}, "needs pool='mean'"),
        ({"feature_head": True}, "needs outputs_features"),
        ({"relative_position": True, "prefix_tokens": 2}, "needs prefix_tokens=1"),
        ({"moving_qkv_bias": True, "refit": True}, "needs refit=False"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.ViT(**options)


@pytest.mark.parametrize(
    "options",
    [
        OPTIONS["siglip"] | {"pre_norm": True, "qk_norm": True, "activation": "quick_gelu"},
        OPTIONS["dinov2"] | {"fc_norm": True},
    ],
    ids=["backbone", "classifier"],
)
def test_options_export(options, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    choices = {"embed_dim": 24, "depth": 2, "num_heads": [0, 2], "mlp_channels": [0, 9]}
    subnet = s4ext.Subnet(embed_dim=24, depth=2, num_heads=[2, 0], mlp_channels=[0, 9])
    model = small_supernet(choices, by_channels=True, **options).extract(subnet)
    files = s4ext.export_model(model, tmp_path, "onnx", resize=False)
    images = torch.randint(256, (3, 3, 12, 12), dtype=torch.uint8)
    (outputs,) = onnxruntime.InferenceSession(files["onnx"]).run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(outputs), model(images), rtol=0, atol=1e-4)

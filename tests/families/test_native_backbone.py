"""A backbone's blocks on the kernels, against its own library in float64."""

import pytest
import torch

import s4ext
from s4ext.families.native_backbone import NativeBackbone
from tests import targets
from tests.families.backbones import LAYERS, PATCH, SIZE, WIDTH, tiny_backbone, tiny_clip
from tests.families.ladders import small_ladder
from tests.networks import random_images, randomise
from tests.reference import assert_same_bits, assert_within_tolerance

pytestmark = pytest.mark.filterwarnings("error:backbone .* runs on PyTorch")


def of_timm(**options):
    return lambda folder: tiny_backbone(folder, **options)


def of_transformers(kind, **options):
    def save(folder):
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(
            kind, image_size=SIZE, patch_size=PATCH, **sizes, **options
        )
        randomise(transformers.AutoModel.from_config(config)).save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text('{"do_normalize": false}')
        return str(folder)

    return save


USUAL = {
    "timm": of_timm(),
    "registers": of_timm(reg_tokens=2, init_values=0.5, qk_norm=True, qkv_bias=False),
    "tanh": of_timm(act_layer="gelu_tanh", pre_norm=True, class_token=False, global_pool="avg"),
    "clip": tiny_clip,
    "vit": of_transformers("vit", intermediate_size=40),
    "dinov2": of_transformers("dinov2", use_swiglu_ffn=True),
}


@pytest.mark.parametrize("kind", USUAL)
def test_features_meet_the_tolerance_with_the_same_bits_in_any_batch(tmp_path, kind):
    supernet = small_ladder(USUAL[kind](tmp_path))
    backbone, images = supernet.front_end, random_images(supernet.family, 5).bfloat16()
    for dtype in (torch.float32, torch.bfloat16):
        features = backbone.natively(images.to(dtype))
        assert_within_tolerance(features, lambda each: backbone(images.to(each)), dtype)
        assert_same_bits(backbone.natively(images[3:4].to(dtype)), features[3:4])


def test_each_instruction_set_gets_weights_in_its_own_form(tmp_path):
    supernet = small_ladder(tiny_backbone(tmp_path))
    backbone, images = supernet.front_end, random_images(supernet.family, 2).bfloat16()
    for name in targets.FLOAT_SETS:
        with targets.open_target(name, images.dtype):
            features = backbone.natively(images)
        assert_within_tolerance(features, lambda each: backbone(images.to(each)), images.dtype)


@pytest.mark.parametrize(
    ("backbone", "reason"),
    [
        (of_timm(act_layer="relu"), "block 0 computes something"),
        (of_timm(scale_mlp_norm=True), "block 0 computes something"),
        (of_timm(norm_layer="rmsnorm"), "of an unknown kind"),
        (of_transformers("vit", hidden_act="gelu_10"), "block 0 computes something"),
    ],
)
def test_unusual_blocks_run_on_pytorch_with_a_warning(tmp_path, backbone, reason):
    supernet = small_ladder(backbone(tmp_path))
    backbone, images = supernet.front_end, random_images(supernet.family, 2)
    with pytest.warns(s4ext.S4Warning, match=f"runs on PyTorch.*{reason}"):
        features = backbone.natively(images)
    assert_same_bits(features, backbone.in_groups(images))


def test_only_the_native_back_end_takes_the_kernels(tmp_path, monkeypatch):
    supernet, batches, run = small_ladder(tiny_backbone(tmp_path)), [], NativeBackbone.__call__
    monkeypatch.setattr(NativeBackbone, "__call__", lambda *a: batches.append(len(a[1])) or run(*a))
    for backend, count in (("torch", 2), ("native", 3)):
        images = random_images(supernet.family, count)
        s4ext.Evaluator(supernet, backend=backend).logits(supernet.space.center, images)
    assert batches == [3]

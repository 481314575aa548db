"""Each kind of model gives its own library's outputs, read from a module and from its files."""

import json

import pytest
import timm
import torch
from timm.layers import SwiGLU, SwiGLUPacked
from timm.models import save_for_hf
from timm.models.swin_transformer import checkpoint_filter_fn
from timm.models.vision_transformer import ResPostBlock

import s4ext
from experiments import architectures
from s4ext import Pretrained, S4Error
from tests.networks import random_images
from tests.pretrained.originals import (
    CLASSES,
    DEPTHS,
    HF_SWIN,
    assert_largest_is,
    randomised,
    timm_vit,
    transformers_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*no image processor")

VIT = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4}
SWIN = {"img_size": 64, "window_size": 2, "embed_dim": 8, "num_heads": (1, 2, 2, 4)}
PLAIN, DISTILLED = "vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"
TINY_SWIN = "swin_tiny_patch4_window7_224"


def assert_is(original, model):
    images = random_images(model.family, 2)
    expected = original(images)
    native = s4ext.Evaluator(model, torch.float32, "native").logits([model.subnet], images)[0]
    for outputs in (model(images), native):
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-4)
    assert model.family.by_channels


def timm_model(name, **options):
    options = (SWIN | DEPTHS if "swin" in name else VIT) | {"num_classes": 5} | options
    return randomised(timm.create_model(name, **options)), options


def named(value):
    return "-".join(value) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (PLAIN, {"num_classes": 0}),
        (PLAIN, {"reg_tokens": 5, "img_size": 8}),
        (PLAIN, {"global_pool": "avg", "qk_norm": True}),
        (PLAIN, {"final_norm": False, "act_layer": "silu"}),
        (DISTILLED, {}),
        (DISTILLED, {"num_classes": 0}),
        ("vit_wee_patch16_reg1_gap_256", {}),
        ("vit_base_patch16_clip_quickgelu_224", {}),
        ("vit_base_patch32_siglip_256", {"num_classes": 0}),
        ("vit_base_patch32_siglip_gap_256", {}),
        ("vit_so150m_patch16_reg4_map_256", {}),
        ("vit_giant_patch14_reg4_dinov2", {"mlp_ratio": 3, "num_classes": 0}),
        (TINY_SWIN, {}),
        (TINY_SWIN, {"num_classes": 0, "img_size": 40, "window_size": 3, "qkv_bias": False}),
        ("swin_s3_tiny_224", {"window_size": (2, 4, 4, 2)}),
    ],
    ids=named,
)
def test_timms_models(tmp_path, name, options):
    original, options = timm_model(name, **options)
    save_for_hf(original, tmp_path, model_args=options, safe_serialization=True)
    for source in (original, tmp_path):
        model = Pretrained(source).model()
        assert_is(original, model)
        assert model.family.outputs_features == (not original.num_classes)


@pytest.mark.parametrize(
    "options",
    [
        {"mlp_layer": SwiGLU, "act_layer": "silu"},
        {"mlp_layer": SwiGLUPacked, "proj_bias": False},
        {"act_layer": lambda: torch.nn.GELU("tanh")},
    ],
)
def test_timms_layers(options):
    original = timm_vit(**options)
    assert_is(original, Pretrained(original).model())


def test_a_side_that_the_patches_do_not_divide_loses_the_pixels_that_timm_ignores():
    original = timm_vit(img_size=18)
    model = Pretrained(original).model()
    assert_is(lambda images: original(torch.nn.functional.pad(images, (0, 2, 0, 2))), model)


@pytest.mark.parametrize(("tag", "outputs"), [("openai", 512), ("openai_ft_in1k", 1000)])
def test_clips_projection_in_timm_gives_features(tag, outputs):
    original, _ = timm_model(f"vit_base_patch16_clip_224.{tag}", num_classes=outputs)
    torch.nn.init.zeros_(original.head.bias)
    model = Pretrained(original).model()
    assert_is(original, model)
    assert model.family.outputs_features == (tag == "openai")


def test_the_count_of_architectures_tells_those_that_load_from_the_rest():
    assert architectures.logit_error(DISTILLED) < architectures.TOLERANCE
    with pytest.raises(S4Error, match="eva02_tiny_patch14_224 is a Eva"):
        architectures.logit_error("eva02_tiny_patch14_224")


def first_token(output):
    return output.last_hidden_state[:, 0]


def pooled(output):
    return output.pooler_output


@pytest.mark.parametrize(
    ("name", "options", "features"),
    [
        ("ViTModel", {"hidden_act": "gelu_new"}, first_token),
        ("DeiTModel", {}, first_token),
        ("DeiTForImageClassification", {}, None),
        ("DeiTForImageClassificationWithTeacher", {}, None),
        ("Dinov2ForImageClassification", {"use_swiglu_ffn": True}, None),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 3}, pooled),
        ("Dinov2WithRegistersForImageClassification", {}, None),
        ("CLIPVisionModel", {}, pooled),
        ("CLIPVisionModelWithProjection", {"projection_dim": 6}, lambda out: out.image_embeds),
        ("CLIPForImageClassification", {}, None),
        ("SiglipVisionModel", {}, pooled),
        ("SiglipVisionModel", {"vision_use_head": False}, lambda out: out[0].mean(1)),
        ("SiglipForImageClassification", {}, None),
        ("SwinModel", HF_SWIN | {"qkv_bias": False}, pooled),
        ("SwinForImageClassification", HF_SWIN, None),
    ],
    ids=named,
)
def test_the_models_of_transformers(tmp_path, name, options, features):
    original = transformers_model(name, **options)
    original.save_pretrained(tmp_path)
    for given in ([original], [tmp_path], [original.state_dict(), tmp_path]):
        model = Pretrained(*given).model()
        assert_is(lambda x: features(original(x)) if features else original(x).logits, model)
        assert model.family.outputs_features == bool(features)
        assert model.class_names == (None if features else tuple(CLASSES))


@pytest.mark.parametrize("name", ["CLIPModel", "SiglipModel"])
def test_a_model_of_images_and_texts_gives_the_features_of_images(tmp_path, name):
    original = transformers_model(name)
    original.save_pretrained(tmp_path)

    def features(images):
        output = original.get_image_features(images)
        return getattr(output, "pooler_output", output)

    for source in (original, tmp_path):
        model = Pretrained(source).model()
        assert_is(features, model)
        assert model.family.outputs_features
    classifier = {f"classifier.{k}": v for k, v in torch.nn.Linear(32, 3).state_dict().items()}
    with pytest.raises(S4Error, match="does not say how the tokens are pooled"):
        Pretrained(original.vision_model.state_dict() | classifier, tmp_path)


def test_mae_is_read_with_no_patch_masked(tmp_path):
    original = transformers_model("ViTMAEForPreTraining", decoder_hidden_size=16)
    original.save_pretrained(tmp_path)
    models = [Pretrained(source).model() for source in (original.vit, tmp_path)]
    assert original.config.mask_ratio == 0.75
    original.config.mask_ratio = 0.0
    for model in models:
        assert_is(lambda images: first_token(original.vit(images)), model)


@pytest.mark.parametrize("size", [8, 28])
@pytest.mark.parametrize(
    "name", ["DeiTModel", "CLIPVisionModel", "SiglipVisionModel", "Dinov2WithRegistersModel"]
)
def test_positions_follow_the_image_size_as_in_transformers(name, size):
    original = transformers_model(name)
    options = {} if "Dinov2" in name else {"interpolate_pos_encoding": True}
    features = first_token if "DeiT" in name else pooled
    assert_is(lambda x: features(original(x, **options)), Pretrained(original).model(size))


def test_a_swins_tables_follow_the_image_size_as_in_timm():
    original, smaller = (timm_model(TINY_SWIN, window_size=4, img_size=n)[0] for n in (128, 72))
    smaller.load_state_dict(checkpoint_filter_fn(original.state_dict(), smaller))
    pretrained = Pretrained(original)
    assert_is(smaller, pretrained.model(72))
    assert_largest_is(smaller, pretrained.supernet(pretrained.space(image_size=72), order=False))


def test_dinov2_takes_224_px_unless_its_processor_says_otherwise(tmp_path):
    original, _ = timm_model("vit_small_patch14_dinov2", img_size=518, patch_size=14, depth=1)
    assert Pretrained(original).model().preprocessing.image_size == 224
    transformers_model("Dinov2Model", image_size=518, patch_size=14).save_pretrained(tmp_path)
    assert Pretrained(tmp_path).model().preprocessing.image_size == 224
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 518, "crop_size": 518}))
    assert Pretrained(tmp_path).model().preprocessing.image_size == 518


@pytest.mark.parametrize("name", ["Dinov2ForImageClassification", "CLIPVisionModelWithProjection"])
def test_a_model_for_other_classes_keeps_the_rows_that_it_knows(name):
    pretrained, names = Pretrained(transformers_model(name)), ["Zebra", "okapi", "tench"]
    whole, model = pretrained.model(), pretrained.model(class_names=names)
    assert (model.class_names, model.family.outputs_features) == (tuple(names), False)
    images = random_images(model.family, 2)
    if whole.family.outputs_features:
        assert pretrained.known_classes(names) == [None] * 3
        assert model(images).shape == (2, 3)
    else:
        assert pretrained.known_classes(names) == [4, None, 0]
        torch.testing.assert_close(model(images)[:, ::2], whole(images)[:, [4, 0]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"global_pool": "avg", "pool_include_prefix": True}, "pool_include_prefix"),
        ({"global_pool": "map", "fc_norm": True}, "a norm after attention pooling"),
        ({"embed_norm_layer": "layernorm"}, "embed_norm_layer"),
        ({"act_layer": "relu"}, "ReLU"),
        ({"norm_layer": "rmsnorm"}, "RmsNorm"),
        ({"mlp_layer": timm.layers.GluMlp}, "gate_last"),
        ({"block_fn": ResPostBlock}, "ResPostBlock"),
        ({"scale_mlp_norm": True}, "blocks.0.mlp.norm.weight"),
        ({"img_size": (16, 32)}, "not square"),
    ],
    ids=named,
)
def test_other_vits_of_timm_are_refused_by_name(options, message):
    with pytest.raises(S4Error, match=message):
        Pretrained(timm_vit(**options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"always_partition": True}, "always_partition"),
        ({"patch_size": 2}, "patch_size=2"),
        ({"depths": (2, 2)}, "stages=2"),
        ({"head_dim": 4}, r"attn\.qkv\.weight of shape"),
        ({"global_pool": "max"}, "global_pool='max'"),
    ],
    ids=named,
)
def test_other_swins_of_timm_are_refused_by_name(tmp_path, options, message):
    original, options = timm_model(TINY_SWIN, **options)
    save_for_hf(original, tmp_path, model_args=options, safe_serialization=True)
    with pytest.raises(S4Error, match=message):
        Pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ViTModel", {"hidden_act": "relu"}, "activation relu"),
        ("BeitModel", {}, "model type beit"),
        ("SwinModel", HF_SWIN | {"use_absolute_embeddings": True}, "use_absolute_embeddings"),
        ("SwinModel", HF_SWIN | {"image_size": 72}, "maps that it pads"),
    ],
    ids=named,
)
def test_other_models_of_transformers_are_refused_by_name(name, options, message):
    with pytest.raises(S4Error, match=message):
        Pretrained(transformers_model(name, **options))

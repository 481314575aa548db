"""An image that is not square becomes the same input as in the model's own library."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

import s4ext
from s4ext import Supernet
from tests.families.backbones import tiny_backbone, tiny_clip
from tests.pretrained import checkpoints
from tests.pretrained.originals import timm_vit, transformers_model

# The margins of the crops take every value modulo 4, on which the libraries' rounding turns.
SHAPES = [(31, 47), (53, 30), (40, 43), (40, 45), (40, 47), (40, 49), (9, 14)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    paths = [root / "val" / "ab"[index > 2] / f"{index}.jpg" for index in range(len(SHAPES))]
    for path, shape in zip(paths, SHAPES, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(*shape, 3), dtype=np.uint8)).save(path)
    return root, [Image.open(path).convert("RGB") for path in paths]


def assert_same_inputs(network, transform, files):
    root, pictures = files
    expected = torch.stack([transform(picture) for picture in pictures])
    images = s4ext.load_data(root, preprocessing=network.preprocessing).val.images
    torch.testing.assert_close(network.preprocessing(images), expected, rtol=0, atol=1e-5)
    return images, expected


def assert_same_logits(supernet, original, transform, files):
    images, inputs = assert_same_inputs(supernet, transform, files)
    ours = supernet(images, supernet.space.largest)
    torch.testing.assert_close(ours, original(inputs), rtol=0, atol=1e-4)


def timm_transform(model, size):
    data = timm.data.resolve_model_data_config(model) | {"input_size": (3, size, size)}
    return timm.data.create_transform(**data)


def processor_in(folder):
    transformers = pytest.importorskip("transformers")
    older = int(transformers.__version__.split(".")[0]) < 5
    options = {"use_fast": False} if older else {"backend": "pil"}
    processor = transformers.AutoImageProcessor.from_pretrained(folder, **options)
    return lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0]


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"crop_pct": 0.7, "interpolation": "bilinear", "mean": (0.5,) * 3},
        {"crop_pct": 0.9, "crop_mode": "squash", "interpolation": "lanczos"},
        {"crop_pct": 1.0},
    ],
)
def test_timms_transform(files, config):
    model = timm_vit()
    model.pretrained_cfg = config
    supernet = Supernet.from_pretrained(model, order=False)
    assert_same_logits(supernet, model, timm_transform(model, 16), files)
    larger = Supernet.from_pretrained(model, image_size=24, order=False)
    assert_same_inputs(larger, timm_transform(model, 24), files)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 16},
        {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": 16, "width": 16},
            "resample": 3,
        },
        {"feature_extractor_type": "DeiTFeatureExtractor", "size": 19, "crop_size": 16},
        {"image_processor_type": "BitImageProcessor", "size": 19, "crop_size": 16},
    ],
)
def test_transformers_processor(files, tmp_path, settings):
    model, statistics = transformers_model(), {"image_mean": [0.4] * 3, "image_std": [0.3] * 3}
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings | statistics))
    supernet = Supernet.from_pretrained(tmp_path, order=False)
    assert_same_logits(supernet, lambda x: model(x).logits, processor_in(tmp_path), files)


def test_dinov2_takes_the_size_of_its_processor(files, tmp_path):
    model = transformers_model("Dinov2Model", image_size=40)
    model.save_pretrained(tmp_path)
    processor = pytest.importorskip("transformers").BitImageProcessor
    processor(size={"shortest_edge": 18}, crop_size=16).save_pretrained(tmp_path)
    model.config.name_or_path = str(tmp_path)
    for source in (tmp_path, model):
        supernet = Supernet.from_pretrained(source, num_classes=2, order=False)

        def original(x, head=supernet.head):
            return model(x).pooler_output @ head.weight.T + head.bias

        assert_same_logits(supernet, original, processor_in(tmp_path), files)


def test_a_border_is_not_dropped_in_silence():
    model = timm_vit()
    model.pretrained_cfg = {"crop_mode": "border"}
    with pytest.warns(s4ext.S4Warning, match="pads its images"):
        assert s4ext.Pretrained(model).preprocessing.geometry.mode == "squash"


@pytest.mark.parametrize("make", [tiny_backbone, tiny_clip])
def test_a_ladder_takes_images_as_its_backbone_does(files, tmp_path, make):
    family = s4ext.LadderDecoder(backbone=make(tmp_path), num_classes=2, head_dim=4)
    supernet = Supernet(s4ext.SearchSpace(family, embed_dim=4, depth=1, mlp_ratio=1))
    if make is tiny_clip:
        transform = processor_in(tmp_path)
    else:
        transform = timm_transform(timm.create_model(f"local-dir:{tmp_path}"), 16)
    assert_same_inputs(supernet, transform, files)


@pytest.mark.parametrize(("size", "resize"), [(36, 41), (32, (32, 32))])
def test_autoformer_crops_all_but_small_images(files, tmp_path, size, resize):
    positions = torch.zeros(1, (size // checkpoints.PATCH) ** 2 + 1, checkpoints.WIDTH)
    weights = checkpoints.random_weights() | {"pos_embed": positions}
    steps = [
        transforms.Resize(resize, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(size),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    supernet = Supernet.from_autoformer(*checkpoints.write(tmp_path, weights))
    assert_same_inputs(supernet, transforms.Compose(steps), files)

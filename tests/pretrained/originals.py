"""Small models of timm and transformers, with random weights."""

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer

import s4ext
from tests.networks import random_images, randomise

CLASSES = ["tench, Tinca tinca", "sea lion", "crane", "crane bird, crane", "zebra"]
DEPTHS = {"depths": (2, 1, 3, 2)}
HF_SWIN = {"image_size": 64, "window_size": 2, "embed_dim": 8, "num_heads": [1, 2, 2, 4], **DEPTHS}


def randomised(model):
    """Its buffers, such as a Swin's masks and indices, stay as they are."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    for name, buffer in randomise(model).named_buffers():
        buffer.copy_(buffers[name])
    return model.eval()


def timm_vit(**options):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4}
    return randomise(VisionTransformer(**sizes | {"num_classes": 5} | options)).eval()


def transformers_model(name="ViTForImageClassification", **options):
    model = getattr(pytest.importorskip("transformers"), name)
    sizes = {"image_size": 16, "patch_size": 4, "hidden_size": 32, "intermediate_size": 80}
    blocks = {"num_hidden_layers": 2, "num_attention_heads": 4}
    settings = options if "Swin" in name else sizes | blocks | options
    if "vision_config" in model.config_class.sub_configs:
        text = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1} | blocks
        settings = {"vision_config": settings, "text_config": text | {"vocab_size": 8}}
    return randomised(
        model(model.config_class(**{"id2label": dict(enumerate(CLASSES))} | settings))
    )


def assert_largest_is(original, supernet):
    images, largest = random_images(supernet.family, 2), supernet.space.largest
    expected = original(images)
    expected = getattr(expected, "logits", expected)
    native = s4ext.Evaluator(supernet, torch.float32, "native").logits([largest], images)[0]
    for logits in (supernet(images, largest), native):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)

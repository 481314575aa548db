"""Small models of timm and transformers, with random weights."""

import pytest
from timm.models.vision_transformer import VisionTransformer

from tests.networks import randomise

CLASSES = ["tench, Tinca tinca", "sea lion", "crane", "crane bird, crane", "zebra"]


def timm_vit(**options):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4}
    return randomise(VisionTransformer(**sizes | {"num_classes": 5} | options)).eval()


def transformers_model(name="ViTForImageClassification", **options):
    model = getattr(pytest.importorskip("transformers"), name)
    sizes = {"image_size": 16, "patch_size": 4, "hidden_size": 32, "intermediate_size": 80}
    blocks = {"num_hidden_layers": 2, "num_attention_heads": 4}
    config = model.config_class(**sizes | blocks | options, id2label=dict(enumerate(CLASSES)))
    return randomise(model(config)).eval()

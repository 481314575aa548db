"""Tiny random backbones in local folders: 16 px images, 17 tokens of width 24, and 4 layers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.networks import randomise

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
SIZE, PATCH, TOKENS, WIDTH, LAYERS = 16, 4, 17, 24, 4


def tiny_backbone(folder, seed=0, **options):
    """Saves a timm ViT in the folder, and returns the name to give to `LadderDecoder`."""
    import timm

    sizes = {"img_size": SIZE, "patch_size": PATCH, "embed_dim": WIDTH, "depth": LAYERS}
    arguments = sizes | {"num_heads": 2} | options
    with torch.random.fork_rng(devices=[]):
        model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments)
    config = {
        "architecture": "vit_tiny_patch16_224",
        "num_classes": 0,
        "model_args": arguments,
        "pretrained_cfg": {"input_size": [3, SIZE, SIZE], "mean": MEAN, "std": STD},
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(randomise(model, seed).state_dict(), Path(folder, "model.safetensors"))
    return str(folder)


def tiny_clip(folder, seed=0):
    """A whole CLIP, with its text model, as transformers saves it."""
    transformers = pytest.importorskip("transformers")
    shared = {"hidden_size": WIDTH, "intermediate_size": 40, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=shared
        | {"num_hidden_layers": 1, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 2},
        vision_config=shared
        | {"num_hidden_layers": LAYERS, "image_size": SIZE, "patch_size": PATCH},
        projection_dim=8,
    )
    with torch.random.fork_rng(devices=[]):
        randomise(transformers.CLIPModel(config), seed).save_pretrained(folder)
    crop = {"height": SIZE, "width": SIZE}
    processor = {"image_mean": MEAN, "image_std": STD, "size": SIZE + 4, "crop_size": crop}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)

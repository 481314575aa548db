"""Small supernets in which every parameter matters."""

import re

import pytest
import torch

import s4ext

VARIANTS = [
    pytest.param({}, id="timm"),
    pytest.param({"relative_position": True, "pool": "mean"}, id="autoformer"),
]
CHOICES = {"embed_dim": [24, 54], "depth": [1, 2, 3], "num_heads": [1, 2, 3], "mlp_ratio": [1, 3.5]}


def inputs(name, weight):
    """Layers that are sliced by head keep their outputs in several dimensions."""
    by_head = re.search(r"\.(q|kv\d?|qkv)\.", name)
    return weight.shape[-1] if by_head else weight[0].numel()


def randomise(module, seed=0):
    """A fresh network has zero biases and faint position tables, which would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith("weight") and parameter.dim() > 1 and "norm" not in name:
                parameter.copy_(noise * inputs(name, parameter) ** -0.5)
            else:
                parameter.copy_(0.3 * noise + name.endswith("weight"))
        for name, statistic in module.named_buffers():
            noise = torch.randn(statistic.shape, generator=generator)
            if name.endswith(("factor", "covariance")):
                covariance = noise @ noise.T / len(noise) + 0.1 * torch.eye(len(noise))
                is_factor = name.endswith("factor")
                statistic.copy_(torch.linalg.cholesky(covariance) if is_factor else covariance)
            else:
                statistic.copy_((0.3 * noise).exp() if name.endswith("var") else 0.3 * noise)
    return module


def small_supernet(choices=CHOICES, **options):
    defaults = {"image_size": 12, "patch_size": 4, "num_classes": 7, "head_dim": 8}
    space = s4ext.SearchSpace(s4ext.ViT(**defaults | options), **choices)
    return randomise(s4ext.Supernet(space)).eval()


def random_images(family, count, seed=0):
    shape = (count, family.in_chans, family.image_size, family.image_size)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

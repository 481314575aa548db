"""Small models with their own preprocessing and class names."""

import torch

import s4ext
from tests.networks import randomise

CLASS_NAMES = ("=cat", "grün", "a,b")
PREPROCESSING = {"mean": (0.3, 0.5, 0.6), "std": (0.2, 0.25, 0.4)}


def small_model(family, subnet):
    preprocessing = s4ext.Preprocessing(family.image_size, **PREPROCESSING)
    return randomise(s4ext.Model(family, subnet, preprocessing, CLASS_NAMES)).eval()


def pixels(*shape, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator)


def tiny_vit():
    family = s4ext.ViT(image_size=8, patch_size=4, num_classes=3, head_dim=4)
    return small_model(family, s4ext.Subnet(8, 1, 2, 1.5))

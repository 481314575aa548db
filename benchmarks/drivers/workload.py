"""The supernet and the validation images that the drivers are measured on."""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from s4ext import SearchSpace, Supernet, ViT
from s4ext.data import Data, load_data
from s4ext.data.source import TensorSource
from s4ext.training import train

_IMAGE_SIZE = 32
_EPOCHS = 6


def load_workload(data_folder: Path, supernet_folder: Path) -> tuple[Supernet, TensorSource]:
    data = load_data(data_folder, image_size=_IMAGE_SIZE)
    if not supernet_folder.exists():
        print(f"Training a supernet into {supernet_folder}", file=sys.stderr)
        _trained(data).save(supernet_folder)
    return Supernet.load(supernet_folder), data.val


def _trained(data: Data) -> Supernet:
    family = ViT(
        image_size=_IMAGE_SIZE,
        patch_size=8,
        head_dim=16,
        num_classes=len(data.class_names),
        in_chans=data.channels,
    )
    space = SearchSpace(
        family, embed_dim=[48, 64, 80], depth=[2, 3, 4], num_heads=[2, 3, 4], mlp_ratio=[1, 2, 3]
    )
    torch.manual_seed(0)
    supernet = Supernet(space)
    train(supernet, data.train, epochs=_EPOCHS, seed=0)
    return supernet

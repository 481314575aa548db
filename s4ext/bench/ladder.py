"""The ladder decoder's workload. Its backbone is a random ViT-S/16, so nothing is downloaded."""

from __future__ import annotations

import functools
from tempfile import TemporaryDirectory

import torch

from s4ext.bench.workloads import SMALL, Sizes, Workload
from s4ext.families import LadderDecoder, ViT
from s4ext.space import SearchSpace, Subnet


@functools.cache
def _backbone_folder() -> TemporaryDirectory[str]:
    import timm
    from timm.models._hub import save_for_hf

    folder = TemporaryDirectory()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = timm.create_model("vit_small_patch16_224", num_classes=0)
    save_for_hf(model, folder.name, safe_serialization=True)
    return folder


def ladder_workload() -> Workload:
    family = LadderDecoder(backbone=_backbone_folder().name, num_classes=100)
    return Workload(
        "ladder",
        SearchSpace(family, embed_dim=(192, 256, 320), depth=(3, 4, 5), mlp_ratio=(2, 3, 4)),
        on_cpu=Sizes(images=32, batches=(4, 8, 32), images_for_many=32, baseline_subnets=3),
        on_gpu=SMALL.on_gpu,
        front_end_macs=int(ViT(num_classes=1).count_macs(Subnet(384, 12, 6, 4))),
    )

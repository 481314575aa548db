"""A workload that takes no time."""

import pytest
import torch

import s4ext
from s4ext.bench.contest import Setting
from s4ext.bench.workloads import Sizes, Workload
from s4ext.cli import main

CPU = Setting(torch.device("cpu"), torch.float32)
SIZES = Sizes(images=4, batches=(2, 4), images_for_many=2, baseline_subnets=2)
FAMILY = s4ext.ViT(image_size=8, patch_size=4, num_classes=5, head_dim=8)
TOY = Workload(
    "toy",
    s4ext.SearchSpace(
        FAMILY, embed_dim=(16, 24), depth=(1, 2), num_heads=(1, 2), mlp_ratio=(1, 2.5)
    ),
    SIZES,
    SIZES,
)


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["bench", "--device", "cpu", *arguments])
    return stopped.value.code, *capsys.readouterr()

"""The spaces that are timed, and how many images a device gets."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from s4ext.families import Shunted, Swin, ViT
from s4ext.space import SearchSpace, Subnets
from s4ext.supernet import Supernet


@dataclass(frozen=True)
class Sizes:
    images: int
    """For each of the baseline's subnets: enough that copying its slices costs it nothing."""
    batches: tuple[int, ...]
    """The baseline runs at the best of these."""
    images_for_many: int
    """What the evaluator gets when it runs many subnets. Fewer images can only count against it."""
    baseline_subnets: int


@dataclass(frozen=True)
class Workload:
    name: str
    space: SearchSpace
    on_cpu: Sizes
    """For two threads."""
    on_gpu: Sizes
    front_end_macs: int = 0
    """For one image. The evaluator pays them once, and the baseline for every subnet."""

    @property
    def family(self) -> Any:
        return self.space.family

    def uniform_subnets(self) -> Subnets:
        """All that give every block the same choices."""
        choices = self.space.to_dict() | {"per_block": False}
        return SearchSpace.from_dict(self.family, choices).all_subnets()

    def with_relative_positions(self) -> Workload:
        family = replace(self.family, relative_position=True)
        return replace(self, space=SearchSpace.from_dict(family, self.space.choices))

    def sizes(self, device: torch.device) -> Sizes:
        if device.type != "cpu":
            return self.on_gpu
        scale, sizes = max(torch.get_num_threads() // 2, 1), self.on_cpu
        return replace(
            sizes,
            images=sizes.images * scale,
            batches=tuple(batch * scale for batch in sizes.batches),
            images_for_many=sizes.images_for_many * scale,
        )

    def supernet(self, device: torch.device) -> Supernet:
        """Seeded weights, none of them zero or one, so that an agreement check sees them all."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            supernet = Supernet(self.space)
            for parameter in supernet.parameters():
                if parameter.dim() == 1:
                    parameter.add_(torch.randn_like(parameter), alpha=0.02)
        return supernet.to(device).eval().requires_grad_(False)

    def images(self, count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        shape = (count, self.family.in_chans, self.family.image_size, self.family.image_size)
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


SMALL = Workload(
    "small",
    SearchSpace(
        ViT(image_size=224, patch_size=16, num_classes=100),
        embed_dim=(320, 384, 448),
        depth=(12, 13, 14),
        num_heads=(5, 6, 7),
        mlp_ratio=(3, 3.5, 4),
    ),
    on_cpu=Sizes(images=32, batches=(2, 4, 8, 32), images_for_many=2, baseline_subnets=3),
    on_gpu=Sizes(images=512, batches=(64, 128, 256, 512), images_for_many=256, baseline_subnets=12),
)
CIFAR = Workload(
    "cifar",
    SearchSpace(
        ViT(image_size=32, patch_size=4, num_classes=10),
        embed_dim=(128, 160, 192),
        depth=(5, 6, 7),
        num_heads=(2, 3, 4),
        mlp_ratio=(2, 2.5, 3),
    ),
    on_cpu=Sizes(images=256, batches=(16, 32, 64, 256), images_for_many=32, baseline_subnets=6),
    on_gpu=Sizes(images=4096, batches=(512, 1024, 4096), images_for_many=2048, baseline_subnets=12),
)
SWIN = Workload(
    "swin",
    SearchSpace(
        Swin(num_classes=100), embed_dim=(84, 96, 108), depth=(4, 6, 8), mlp_ratio=(3, 3.5, 4)
    ),
    on_cpu=Sizes(images=32, batches=(1, 2, 4, 8, 32), images_for_many=4, baseline_subnets=3),
    on_gpu=SMALL.on_gpu,
)
SHUNTED = Workload(
    "shunted",
    SearchSpace(
        Shunted(num_classes=100), embed_dim=(56, 64, 72), depth=(3, 4, 5), mlp_ratio=(3, 3.5, 4)
    ),
    on_cpu=SWIN.on_cpu,
    on_gpu=SMALL.on_gpu,
)

"""More inputs than there are images: each image, its mirror image, and then random crops."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.data.source import ImageSource
from s4ext.errors import S4Error
from s4ext.supernet.network import Network

_LEAST_AREA = 0.4
_MOST_ASPECT = 4 / 3


class Views:
    """`count` inputs for `network`, which the seed alone decides.

    With fewer views than images, they are a random sample of the images.
    """

    def __init__(self, images: ImageSource, network: Network, count: int, seed: int) -> None:
        self._images, self._network = images, network
        generator, total = torch.Generator().manual_seed(seed), len(images)
        passes = [torch.randperm(total, generator=generator) for _ in range(0, count, total)]
        self._sources = torch.cat(passes)[:count]
        self._boxes = _random_boxes(count, generator)
        self._boxes[: 2 * total] = torch.eye(2, 3)
        self._boxes[total : 2 * total, 0, 0] = -1

    def __len__(self) -> int:
        return len(self._sources)

    def read(self, places: Tensor) -> Tensor:
        """Normalised float32 images, on the network's device."""
        device = next(self._network.parameters()).device
        images = self._images.read(self._sources[places])[0].to(device)
        x = self._network.to_input(images, torch.float32)
        if not x.isfinite().all():
            raise S4Error("the images hold NaN or infinity")
        grid = F.affine_grid(self._boxes[places].to(device), list(x.shape), align_corners=False)
        return F.grid_sample(x, grid, padding_mode="border", align_corners=False)

    def batches(self, size: int) -> Iterator[Tensor]:
        return map(self.read, torch.arange(len(self)).split(size))


def _random_boxes(count: int, generator: torch.Generator) -> Tensor:
    """[count, 2, 3]: affine maps that crop, and mirror half of the time."""
    area, aspect, mirror, *places = torch.rand(5, count, generator=generator)
    side = (_LEAST_AREA + (1 - _LEAST_AREA) * area).sqrt()
    stretch = _MOST_ASPECT ** (aspect - 0.5)
    sides = torch.stack([side * stretch, side / stretch], 1).clamp(max=1)
    centres = (1 - sides) * (2 * torch.stack(places, 1) - 1)
    sides[:, 0] *= torch.where(mirror < 0.5, -1, 1)
    return torch.cat([sides.diag_embed(), centres[..., None]], 2)

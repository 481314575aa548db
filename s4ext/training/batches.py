"""Feeds shuffled batches to the device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from PIL import Image
from timm.data.auto_augment import rand_augment_transform
from torch.utils.data import DataLoader, Dataset

from s4ext.data.pixels import as_picture
from s4ext.data.source import Batch, ImageSource, TensorSource, to_device
from s4ext.devices import free_gpu_bytes
from s4ext.errors import S4Error
from s4ext.evaluation.features import FeatureSource
from s4ext.ranks import ALONE, Ranks
from s4ext.supernet import Preprocessing
from s4ext.supernet.network import Network
from s4ext.training.division import divided_batch
from s4ext.training.recipe import Recipe
from s4ext.training.seeding import derive_seed, seeded

_CPU = torch.device("cpu")
_MAX_WORKERS = 16
# The rest of a GPU's free memory is left for the activations.
_RESIDENT_SHARE = 0.25
_FEATURE_BYTES_ON_HOST = 2 << 30


def resident(source: ImageSource, device: torch.device) -> ImageSource:
    """The source on the device, or streaming to it if it would crowd out the network."""
    free = free_gpu_bytes(device) if device.type == "cuda" else float("inf")
    return source.resident(device, _RESIDENT_SHARE * free)


def cached_features(network: Network, source: ImageSource, dtype: torch.dtype) -> ImageSource:
    device = next(network.parameters()).device
    on_gpu = device.type == "cuda"
    limit = int(_RESIDENT_SHARE * free_gpu_bytes(device)) if on_gpu else _FEATURE_BYTES_ON_HOST
    return FeatureSource(network, source, dtype, limit, ahead=True)


class Batches:
    """Whole batches only: each epoch leaves out the few images that its shuffle puts last.

    Ranks divide each batch among them, so their number changes neither the steps nor the images.
    """

    def __init__(
        self,
        source: ImageSource,
        recipe: Recipe,
        preprocessing: Preprocessing,
        device: torch.device,
        ranks: Ranks = ALONE,
    ) -> None:
        self._size, self._own = divided_batch(recipe, len(source), ranks)
        self._ranks = ranks
        self._device, self._rand_augment = device, None
        if recipe.rand_augment:
            self._rand_augment = _RandAugment(recipe.rand_augment, preprocessing.mean)
        self._source = resident(source, _CPU if self._rand_augment else device)

    def __len__(self) -> int:
        return len(self._source) // self._size

    @property
    def own_share(self) -> float:
        return (self._own.stop - self._own.start) / self._size

    def epoch(self, seed: int) -> Iterator[Batch]:
        order = torch.randperm(len(self._source), generator=torch.Generator().manual_seed(seed))
        order = order[: len(self) * self._size].view(len(self), self._size)[:, self._own]
        if isinstance(self._source, TensorSource):
            order = order.to(self._source.images.device)
        batches = map(self._source.read, order)
        return self._rand_augmented(batches, seed) if self._rand_augment else batches

    def _rand_augmented(self, batches: Iterator[Batch], seed: int) -> Iterator[Batch]:
        """Worker processes run ahead of a GPU. On the CPU they would only take its cores."""
        assert self._rand_augment
        on_gpu = self._device.type == "cuda"
        numbers = count(self._ranks.index, self._ranks.count)
        loader = DataLoader(
            self._rand_augment,
            sampler=((derive_seed(seed, next(numbers)), _as_bytes(batch)) for batch in batches),
            batch_size=None,
            num_workers=min(torch.get_num_threads(), _MAX_WORKERS) if on_gpu else 0,
            pin_memory=on_gpu,
            generator=torch.Generator(),
        )
        for images, labels in loader:
            yield to_device(images, self._device), to_device(labels, self._device)


def _as_bytes(batch: Batch) -> Batch:
    images, _ = batch
    if images.dtype != torch.uint8 or images.shape[1] not in (1, 3):
        raise S4Error(
            f"RandAugment needs uint8 images of 1 or 3 channels, not {images.dtype} of shape "
            f"{list(images.shape)}: pass those, or rand_augment=0"
        )
    return batch


@dataclass(frozen=True)
class _RandAugment(Dataset[Batch]):
    """Indexed by a seed and a batch, so that the result does not depend on which worker runs it."""

    magnitude: int
    mean: tuple[float, ...]

    def __getitem__(self, job: tuple[int, Batch]) -> Batch:
        seed, (images, labels) = job
        transform = rand_augment_transform(
            f"rand-m{self.magnitude}-mstd0.5-inc1",
            {
                "img_mean": tuple(min(255, max(0, round(255 * value))) for value in self.mean),
                "interpolation": Image.Resampling.BICUBIC,
            },
        )
        with seeded(seed):
            results = [np.atleast_3d(transform(as_picture(image))) for image in images.numpy()]
        return torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2).contiguous(), labels

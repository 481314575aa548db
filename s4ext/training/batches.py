"""Feeds shuffled batches to the device."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise

import torch
from torch import Tensor

from s4ext.data.source import Batch, ImageSource, TensorSource, to_device
from s4ext.devices import free_gpu_bytes
from s4ext.errors import S4Error
from s4ext.evaluation.features import FeatureSource
from s4ext.ranks import Ranks
from s4ext.supernet.network import Network
from s4ext.training.crops import Floats, stored_side
from s4ext.training.determinism import deterministic
from s4ext.training.recipe import Recipe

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
    with deterministic(device):
        return FeatureSource(network, source, dtype, limit, ahead=True)


def divided_batch(recipe: Recipe, images: int, ranks: Ranks) -> tuple[int, slice]:
    """How large a batch is, and which part of it this rank trains on."""
    size = min(recipe.batch_size, images)
    if size < ranks.count:
        needed = f"{ranks.count} ranks need a batch of at least {ranks.count} images"
        if images < ranks.count:
            raise S4Error(f"{needed}, and the training set has {images}: start fewer ranks")
        raise S4Error(f"{needed}, and it has {size}: raise batch_size, or start fewer ranks")
    return size, ranks.share(size)


class Batches:
    """Whole batches only: each epoch leaves out the few images that its shuffle puts last.

    Ranks divide each batch among them, so their number changes neither the steps nor the images.
    """

    def __init__(
        self,
        source: ImageSource,
        recipe: Recipe,
        network: Network,
        ranks: Ranks,
        feature_dtype: torch.dtype | None = None,
    ) -> None:
        """With `feature_dtype`, batches hold the front end's features in place of the images."""
        self._size, self._own = divided_batch(recipe, source.epoch_size, ranks)
        self._steps, self._order = source.epoch_size // self._size, source.epoch_order
        self._device, self._aspects = next(network.parameters()).device, None
        if feature_dtype:
            source = cached_features(network, source, feature_dtype)
        elif recipe.crops and (whole := getattr(source, "whole", None)):
            side = stored_side(network.family.image_size, recipe.min_crop_area)
            source, aspects = whole(side)
            self._aspects = aspects.double().numpy()
        self._source = resident(source, self._device)
        # Not a caller's dataset, whose transforms may draw from the global generators.
        on_host = isinstance(source, TensorSource) and source.labels.is_cpu
        streams = on_host and not isinstance(self._source, TensorSource)
        self._streamed = source if streams else None

    def __len__(self) -> int:
        return self._steps

    @property
    def own_share(self) -> float:
        return (self._own.stop - self._own.start) / self._size

    def epoch(self, seed: int) -> Iterator[tuple[Tensor, Tensor, Floats | None]]:
        """Images, labels, and the originals' aspect ratios if the images are for cropping."""
        order = self._order(seed)[: len(self) * self._size].view(len(self), -1)[:, self._own]
        for positions, batch in zip(order, self._read(order), strict=True):
            yield *batch, None if self._aspects is None else self._aspects[positions.numpy()]

    def _read(self, order: Tensor) -> Iterator[Batch]:
        if self._streamed is not None:
            return _read_ahead(self._streamed, order, self._device)
        return map(self._source.read, order)


def _read_ahead(source: ImageSource, order: Tensor, gpu: torch.device) -> Iterator[Batch]:
    """A thread gathers the next batch, while this one keeps the GPU busy."""

    def gathered(positions: Tensor) -> Batch:
        images, labels = source.read(positions)
        # A new thread starts on the first GPU, which may be another rank's.
        with torch.cuda.device(gpu):
            return images.pin_memory(), labels

    with ThreadPoolExecutor(1) as thread:
        reads = (thread.submit(gathered, positions) for positions in order)
        for read, _ in pairwise(chain(reads, [None])):
            assert read
            images, labels = read.result()
            yield to_device(images, gpu), to_device(labels, gpu)

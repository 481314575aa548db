"""Builds and seeds the networks that a config trains."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from s4ext.data import Data
from s4ext.data.statistics import channel_statistics
from s4ext.errors import S4Error
from s4ext.evaluation.retry import is_out_of_memory
from s4ext.geometry import CENTRAL_SQUARE
from s4ext.pipeline.preparation import Setup
from s4ext.ranks import ALONE, Ranks
from s4ext.seeding import derive_seed, seeded
from s4ext.space import SearchSpace, Subnet
from s4ext.supernet import Model, Preprocessing, Supernet
from s4ext.training.recipe import Recipe
from s4ext.training.trainer import Trainer, training

_WEIGHTS, _TRAINING = range(2)
_ORDERED_BY_IN_FORMAT_1 = 32
FINAL_MODEL = 0  # Supernets are numbered from 1.


class Builder:
    """Makes networks as they are before training."""

    def __init__(self, setup: Setup, data: Data) -> None:
        self._family, self._pretrained, self._data = setup.space.family, setup.pretrained, data

    def supernet(self, space: SearchSpace) -> Supernet:
        if self._pretrained:
            images = self._images_to_order_by(self._pretrained.preprocessing)
            supernet = self._pretrained.supernet(space, self._data.class_names, images=images)
            supernet.preprocessing = self._as_begun(supernet.preprocessing)
            return supernet
        return Supernet(space, self._preprocessing, self._data.class_names)

    def model(self, subnet: Subnet) -> Model:
        return Model(self._family, subnet, self._preprocessing, self._data.class_names)

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        statistics = self._family.preprocessing() or channel_statistics(self._data.train)
        return self._as_begun(Preprocessing(self._family.image_size, *statistics))

    def _images_to_order_by(self, preprocessing: Preprocessing) -> Any:
        """A run's supernets must share one order, or a warm start would mix up their channels."""
        train = self._data.train
        if self._data.geometry != CENTRAL_SQUARE:
            return train
        count = min(len(train), _ORDERED_BY_IN_FORMAT_1)
        squares, _ = train.read(torch.arange(count) * len(train) // count)
        return self._as_begun(replace(preprocessing, image_size=self._family.image_size))(squares)

    def _as_begun(self, preprocessing: Preprocessing) -> Preprocessing:
        """A run of format 1 keeps to central squares, also for the networks that it has left."""
        is_format_1 = self._data.geometry == CENTRAL_SQUARE
        return replace(preprocessing, geometry=CENTRAL_SQUARE) if is_format_1 else preprocessing


@contextmanager
def new_training(
    build: Callable[[], Supernet | Model],
    images: Any,
    recipe: Recipe,
    seed: int,
    number: int,
    device: torch.device,
    ranks: Ranks = ALONE,
) -> Iterator[tuple[Supernet | Model, Trainer]]:
    """Each `number` has weights and an order of training of its own."""
    try:
        with seeded(derive_seed(seed, number, _WEIGHTS)):
            network = build().to(device)
        seed = derive_seed(seed, number, _TRAINING)
        with training(network, images, recipe, seed, ranks) as trainer:
            yield network, trainer
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        section = "retrain" if number == FINAL_MODEL else "train"
        raise S4Error(
            f"{device} ran out of memory in training, on batches of {recipe.batch_size}: free it "
            f"or add GPUs, and repeat the command; or set a lower {section}.batch_size and pass "
            "another --out"
        ) from None

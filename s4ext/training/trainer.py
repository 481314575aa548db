"""Trains a supernet, or a plain model."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from s4ext.data import ImageSource, as_source
from s4ext.errors import S4Error
from s4ext.evaluation.features import is_keeping_features
from s4ext.geometry import WHOLE
from s4ext.ranks import ALONE, Ranks
from s4ext.seeding import derive_seed, seeded
from s4ext.space import Subnet
from s4ext.space.values import checked_seed
from s4ext.steps.front_end import Features
from s4ext.steps.step import Branch, Step, is_norm
from s4ext.supernet import Model, Supernet
from s4ext.training.adamw import WholeAdamW
from s4ext.training.augment import Augmentation
from s4ext.training.batches import Batches
from s4ext.training.crops import Floats, stored_side
from s4ext.training.determinism import deterministic
from s4ext.training.heap import reuse_freed_memory
from s4ext.training.muon import SlicedMuon
from s4ext.training.precision import trains_in_bf16
from s4ext.training.recipe import Recipe, make_recipe
from s4ext.training.sampling import subnets_by_step

# Looking at the loss waits for the device, so it happens only this often.
_STEPS_BETWEEN_CHECKS = 50
_ORDER, _SUBNETS, _AUGMENTATION = range(3)  # Each further rank augments by the next number.


@dataclass(frozen=True)
class Epoch:
    """One point of the training curve.

    Attributes:
        loss: the mean over the epoch's steps.
        lr: the learning rate at its last step.
        seconds: how long it took.
    """

    loss: float
    lr: float
    seconds: float


def train(
    network: Supernet | Model,
    data: Any,
    *,
    seed: int = 0,
    recipe: str = "default",
    on_step: Callable[[int, int], object] | None = None,
    **settings: Any,
) -> list[Epoch]:
    """Train in place, on the device that holds the weights.

    The global random generators and the network's train or eval mode are left as they were.

    Args:
        network: a `Supernet`, whose steps each train random subnets, or a `Model`.
        data: `(images, labels)`, a `Dataset`, a `DataLoader` or a split of `load_data`.
        seed: decides the order of the images, the subnets and the augmentation.
        recipe: "default" or "deit".
        on_step: called with the steps done so far, and their total.
        **settings: override the recipe, as `epochs=10`, `lr=1e-3` or `sampling="sandwich"` do.
            docs/training.md lists them.

    Returns:
        An `Epoch` for each epoch.

    Raises:
        S4Error: for a wrong setting, data that does not fit the network, or a loss that diverges.

    Example:
        >>> curve = s4ext.train(supernet, data.train, epochs=10)
    """
    if not isinstance(network, Supernet | Model):
        raise S4Error(f"train needs a Supernet or a Model, not {type(network).__name__}")
    if network.family.refit:
        # Its weights are pretrained.
        settings = {"optimizer": "adamw"} | settings
    chosen = make_recipe(recipe, settings)
    seed, source = checked_seed(seed), _source_for(network, data, chosen)
    if source.batch_size and "batch_size" not in settings:
        chosen = make_recipe(recipe, settings | {"batch_size": source.batch_size})
    with training(network, source, chosen, seed) as trainer:
        return [trainer.run_epoch(epoch, on_step) for epoch in range(trainer.epochs)]


@contextmanager
def training(
    network: Supernet | Model, data: Any, recipe: Recipe, seed: int, ranks: Ranks = ALONE
) -> Iterator[Trainer]:
    """For a caller that runs the epochs itself."""
    source = _source_for(network, data, recipe)
    network.record_training(source.seen, source.levels)
    modes = {module: module.training for module in network.modules()}
    try:
        with torch.enable_grad():
            network.train().zero_grad()
            with closing(Trainer(network, source, recipe, seed, ranks)) as trainer:
                yield trainer
    finally:
        network.zero_grad()
        for module, mode in modes.items():
            module.training = mode


def _source_for(network: Supernet | Model, data: Any, recipe: Recipe) -> ImageSource:
    preprocessing = network.preprocessing
    # A dataset's pictures must reach the crop whole. A split gives them so when `Batches` asks.
    if recipe.crops and not isinstance(data, ImageSource):
        side = stored_side(preprocessing.image_size, recipe.min_crop_area)
        preprocessing = replace(preprocessing, image_size=side, geometry=WHOLE)
    return as_source(
        data,
        num_classes=network.family.num_classes,
        preprocessing=preprocessing,
        class_names=network.class_names,
        training=True,
    )


def _width(steps: Sequence[Step]) -> int:
    """Of the stream where the first branch reads it, through its norm."""
    shapes = (step.shapes() for step in steps if isinstance(step, Branch))
    return next((shape[0] for own in shapes for name, shape in own.items() if is_norm(name)), 0)


class Trainer:
    """An epoch's randomness depends on the seed and its number alone, not on earlier epochs.

    So `state` is all that it takes to carry on, and every rank draws the same subnets.
    """

    def __init__(
        self,
        network: Supernet | Model,
        source: ImageSource,
        recipe: Recipe,
        seed: int,
        ranks: Ranks,
    ) -> None:
        self._network, self._recipe, self._seed, self._ranks = network, recipe, seed, ranks
        self.epochs = recipe.epochs_on(source.epoch_size)
        self._parameters = list(network.parameters())
        self._device = device = self._parameters[0].device
        reuse_freed_memory()
        self._augment = Augmentation(recipe, network, device)
        typical = network.space.center if isinstance(network, Supernet) else network.subnet
        front_end = network.front_end
        width = max(_width(network.steps(typical)), front_end.shape[-1] if front_end else 0)
        self._bf16 = trains_in_bf16(recipe.precision, device, width)
        self._feature_dtype = torch.bfloat16 if self._bf16 else self._parameters[0].dtype
        read_again = self.epochs > 1 or is_keeping_features()
        self._cached = front_end is not None and read_again and not recipe.augments
        cached_as = self._feature_dtype if self._cached else None
        self._batches = Batches(source, recipe, network, ranks, cached_as)
        self._forward: nn.Module = network
        if ranks.count > 1:
            # A shallow subnet leaves later blocks out. And without this, DDP regroups gradients
            # after its first step, so that a resumed training would sum them in another order.
            self._forward = DistributedDataParallel(
                network,
                process_group=ranks.group_for(device),
                find_unused_parameters=True,
            )
        self._total_steps = self.epochs * len(self._batches)
        self._optimizer = (
            SlicedMuon(network, recipe, self._total_steps, self._bf16)
            if recipe.optimizer == "muon"
            else WholeAdamW(network, recipe, self._total_steps)
        )
        self._images_finite = torch.ones((), dtype=torch.bool, device=device)

    def close(self) -> None:
        """Let go of the ranks' group, which an error's traceback would otherwise keep."""
        self._forward = self._network

    def state(self) -> dict[str, Tensor]:
        state = {f"network/{name}": value for name, value in self._network.state_dict().items()}
        for name, parameter in self._network.named_parameters():
            moments = self._optimizer.state.get(parameter, {})
            state |= {f"{moment}/{name}": value for moment, value in moments.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        weights, parameters = {}, dict(self._network.named_parameters())
        for key, value in state.items():
            kind, name = key.split("/")
            if kind == "network":
                weights[name] = value
            else:
                self._optimizer.state[parameters[name]][kind] = value.to(self._device, copy=True)
        self._network.load_state_dict(weights)

    def run_epoch(self, epoch: int, on_step: Callable[[int, int], object] | None) -> Epoch:
        started, steps = time.perf_counter(), len(self._batches)
        total_loss = torch.zeros((), device=self._device)
        batches = self._batches.epoch(derive_seed(self._seed, epoch, _ORDER))
        numbers = range(epoch * steps, (epoch + 1) * steps)
        subnets = self._subnets(numbers, derive_seed(self._seed, epoch, _SUBNETS))
        with seeded(
            derive_seed(self._seed, epoch, _AUGMENTATION + self._ranks.index), self._device
        ):
            for step, batch, paths in zip(numbers, batches, subnets, strict=True):
                inputs, targets = self._inputs(*batch)
                with deterministic(self._device):
                    total_loss += self._step(inputs, targets, paths)
                    rate = self._optimizer.step(step, paths)
                if (step + 1) % _STEPS_BETWEEN_CHECKS == 0:
                    self._checked_sum("loss", total_loss, epoch)
                if on_step:
                    on_step(step + 1, self._total_steps)
        loss = self._checked_sum("loss", total_loss, epoch) / steps
        self._checked_sum("weights", torch.nn.utils.get_total_norm(self._parameters), epoch)
        return Epoch(loss, rate, time.perf_counter() - started)

    def _subnets(self, steps: range, seed: int) -> Iterator[Sequence[Subnet]]:
        """The subnets that each step trains."""
        if isinstance(self._network, Model):
            return iter([[self._network.subnet]] * len(steps))
        return subnets_by_step(self._network.space, self._recipe.sampling, steps, seed)

    def _inputs(
        self, images: Tensor, labels: Tensor, aspects: Floats | None
    ) -> tuple[Tensor | Features, Tensor]:
        """The augmented images, or their kept features, and their targets."""
        if self._cached:
            # A pixel that is not finite spreads to every token, so one feature an image tells.
            self._images_finite &= images.flatten(1)[:, 0].isfinite().all()
            return Features(images), labels
        if images.is_floating_point():
            self._images_finite &= images.isfinite().all()
        else:
            self._network.record_uint8_training()
        return self._augment(images, labels, aspects)

    def _step(self, given: Tensor | Features, targets: Tensor, subnets: Sequence[Subnet]) -> Tensor:
        """Sums the subnets' gradients. Returns this rank's part of the loss."""
        network, recipe, share = self._network, self._recipe, self._batches.own_share
        if network.front_end is not None and isinstance(given, Tensor):
            given = Features(network.front_end(given.to(self._feature_dtype)))
        losses = []
        for number, subnet in enumerate(subnets, 1):
            inputs = (given, subnet) if isinstance(network, Supernet) else (given,)
            with self._exchanging(number == len(subnets)):
                with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
                    logits = self._forward(*inputs, drop_path=recipe.drop_path, fused=True)
                loss = F.cross_entropy(logits, targets, label_smoothing=recipe.label_smoothing)
                # Gradients are averaged over the ranks, whose parts of a batch may differ in size.
                (loss * (share * self._ranks.count)).backward()
            losses.append(loss.detach())
        return torch.stack(losses).mean() * share

    def _exchanging(self, gradients: bool) -> AbstractContextManager[None]:
        if isinstance(self._forward, DistributedDataParallel) and not gradients:
            return self._forward.no_sync()
        return nullcontext()

    def _checked_sum(self, what: str, value: Tensor, epoch: int) -> float:
        """Over the ranks. All of them stop if it is not finite."""
        found = self._ranks.gathered((value.item(), bool(self._images_finite)))
        if not math.isfinite(number := sum(part for part, _ in found)):
            if all(images_finite for _, images_finite in found):
                rate = f"a learning rate of {self._recipe.lr:g}"
                cause = f"Training diverged at {rate}: set a lower lr, or a longer warmup"
            else:
                cause = "Some training images hold NaN or infinity"
            with self._ranks.together():
                raise S4Error(f"the {what} became {number} in epoch {epoch + 1}. {cause}")
        return number

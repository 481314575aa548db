"""Trains a supernet, or a plain model."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.data import ImageSource, as_source
from s4ext.errors import S4Error
from s4ext.evaluation.features import is_keeping_features
from s4ext.families.front_end import Features
from s4ext.space import Subnet
from s4ext.space.values import checked_seed
from s4ext.supernet import Model, Supernet
from s4ext.training.precision import trains_in_bf16
from s4ext.training.recipe import Recipe, make_recipe
from s4ext.training.seeding import derive_seed, seeded

# Looking at the loss waits for the device, so it happens only this often.
_STEPS_BETWEEN_CHECKS = 50
_FINAL_LR_SHARE = 0.01
_ORDER, _SUBNETS, _AUGMENTATION = range(3)


@dataclass(frozen=True)
class Epoch:
    """One point of the training curve: the mean loss, and the learning rate at the last step."""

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
    """Train in place, on the device that holds the weights, and return the curve.

    `data` is `(images, labels)`, a `Dataset`, a `DataLoader` or a split of `load_data`.
    `recipe` is "default" or "deit", and `settings` such as `epochs=10`, `lr=1e-3` or
    `sampling="sandwich"` override it. `on_step(done, total)` reports progress.
    The global random generators and the network's train or eval mode are left as they were.
    """
    if not isinstance(network, Supernet | Model):
        raise S4Error(f"train needs a Supernet or a Model, not {type(network).__name__}")
    chosen, seed, family = make_recipe(recipe, settings), checked_seed(seed), network.family
    source = as_source(
        data, num_classes=family.num_classes, channels=family.in_chans, image_size=family.image_size
    )
    with _training(network):
        trainer = _Trainer(network, source, chosen, seed)
        return [trainer.run_epoch(epoch, on_step) for epoch in range(chosen.epochs)]


@contextmanager
def _training(network: Supernet | Model) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    try:
        with torch.enable_grad():
            network.train().zero_grad()
            yield
    finally:
        network.zero_grad()
        for module, mode in modes.items():
            module.training = mode


class _Trainer:
    """An epoch's randomness depends on the seed and its number alone, not on earlier epochs."""

    def __init__(
        self, network: Supernet | Model, source: ImageSource, recipe: Recipe, seed: int
    ) -> None:
        # timm takes seconds to import, which only those who train should pay.
        from timm.optim import create_optimizer_v2
        from timm.scheduler import CosineLRScheduler

        from s4ext.training.augment import Augmentation
        from s4ext.training.batches import Batches, cached_features

        self._network, self._recipe, self._seed = network, recipe, seed
        self._parameters = list(network.parameters())
        self._device = device = self._parameters[0].device
        self._augment = Augmentation(recipe, network.family.num_classes, device)
        typical = network.space.center if isinstance(network, Supernet) else network.subnet
        front_end = network.front_end
        width = max(typical.embed_dim, front_end.shape[-1] if front_end else 0)
        self._bf16 = trains_in_bf16(recipe.precision, device, width)
        self._feature_dtype = torch.bfloat16 if self._bf16 else self._parameters[0].dtype
        read_again = recipe.epochs > 1 or is_keeping_features()
        self._cached = front_end is not None and read_again and not recipe.augments
        if self._cached:
            source = cached_features(network, source, self._feature_dtype)
        self._batches = Batches(source, recipe, network.preprocessing, device)
        self._optimizer = create_optimizer_v2(
            network, "adamw", lr=recipe.lr, weight_decay=recipe.weight_decay, fused=True
        )
        self._total_steps = recipe.epochs * len(self._batches)
        warmup_steps = int(recipe.warmup * self._total_steps)
        self._schedule = CosineLRScheduler(
            self._optimizer,
            t_initial=max(self._total_steps - warmup_steps, 2),
            lr_min=recipe.lr * _FINAL_LR_SHARE,
            warmup_t=warmup_steps,
            warmup_lr_init=recipe.lr * _FINAL_LR_SHARE,
            warmup_prefix=True,
            t_in_epochs=False,
        )
        self._images_finite = torch.ones((), dtype=torch.bool, device=device)

    def run_epoch(self, epoch: int, on_step: Callable[[int, int], object] | None) -> Epoch:
        started, steps = time.perf_counter(), len(self._batches)
        total_loss = torch.zeros((), device=self._device)
        batches = self._batches.epoch(derive_seed(self._seed, epoch, _ORDER))
        subnets = self._subnets(derive_seed(self._seed, epoch, _SUBNETS), steps)
        with seeded(derive_seed(self._seed, epoch, _AUGMENTATION), self._device):
            for step, (batch, paths) in enumerate(
                zip(batches, subnets, strict=True), epoch * steps
            ):
                self._schedule.step_update(step)
                total_loss += self._step(*batch, paths)
                if (step + 1) % _STEPS_BETWEEN_CHECKS == 0:
                    self._check_finite("loss", total_loss, epoch)
                if on_step:
                    on_step(step + 1, self._total_steps)
        self._check_finite("loss", total_loss, epoch)
        self._check_finite("weights", torch.nn.utils.get_total_norm(self._parameters), epoch)
        lr = self._optimizer.param_groups[0]["lr"]
        return Epoch(total_loss.item() / steps, lr, time.perf_counter() - started)

    def _subnets(self, seed: int, steps: int) -> Iterator[Sequence[Subnet]]:
        """The subnets that each step trains."""
        if isinstance(self._network, Model):
            return iter([[self._network.subnet]] * steps)
        space = self._network.space
        if self._recipe.sampling == "single":
            return ([subnet] for subnet in space.sample(steps, seed))
        ends, drawn = [space.largest, space.smallest], space.sample(2 * steps, seed)
        return ([*ends, drawn[2 * i], drawn[2 * i + 1]] for i in range(steps))

    def _inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor | Features, Tensor]:
        """What all of a step's subnets read, and their targets."""
        network = self._network
        if self._cached:
            # A pixel that is not finite spreads to every token, so one feature an image tells.
            self._images_finite &= images.flatten(1)[:, 0].isfinite().all()
            return Features(images), labels
        if images.is_floating_point():
            self._images_finite &= images.isfinite().all()
        images, targets = self._augment(network.to_input(images, torch.float32), labels)
        if network.front_end is None:
            return images, targets
        return Features(network.front_end(images.to(self._feature_dtype))), targets

    def _step(self, images: Tensor, labels: Tensor, subnets: Sequence[Subnet]) -> Tensor:
        """One update from the subnets' summed gradients. Returns their mean loss."""
        network, recipe = self._network, self._recipe
        given, targets = self._inputs(images, labels)
        losses = []
        for subnet in subnets:
            inputs = (given, subnet) if isinstance(network, Supernet) else (given,)
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
                logits = network(*inputs, drop_path=recipe.drop_path)
            loss = F.cross_entropy(logits, targets, label_smoothing=recipe.label_smoothing)
            loss.backward()
            losses.append(loss.detach())
        if recipe.clip_grad:
            torch.nn.utils.clip_grad_norm_(self._parameters, recipe.clip_grad, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return torch.stack(losses).mean()

    def _check_finite(self, what: str, value: Tensor, epoch: int) -> None:
        if math.isfinite(number := value.item()):
            return
        if self._images_finite:
            cause = f"Training diverged: lower lr from {self._recipe.lr:g}, or raise warmup"
        else:
            cause = "Some training images hold NaN or infinity"
        raise S4Error(f"the {what} became {number} in epoch {epoch + 1}. {cause}")

"""What a supernet and a plain model share: named parameters, and running steps on them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from s4ext.errors import S4Error
from s4ext.families import Family
from s4ext.families.step import Branch, Parameters, Shape, Step
from s4ext.ops.operands import Layer
from s4ext.ops.pytorch import PYTORCH, leading
from s4ext.space import Subnet
from s4ext.supernet.preprocessing import Preprocessing

_EMBEDDING_STD = 0.02


class LiveWeights:
    """Implements `Weights` with a module's own parameters, so that gradients reach them."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def tensor(self, name: str) -> Tensor:
        return attrgetter(name)(self._module)

    def layer(self, name: str, *, bias: bool = True) -> Layer:
        weight = self.tensor(f"{name}.weight").flatten(1)
        return Layer(weight, self.tensor(f"{name}.bias") if bias else None)

    def derived(self, compute: Callable[[Parameters], Tensor]) -> Tensor:
        return compute(self.tensor)


def _initial(name: str, shape: Shape) -> Tensor:
    if name.endswith(".bias"):
        return torch.zeros(shape)
    if not name.endswith(".weight"):
        return torch.empty(shape).normal_(std=_EMBEDDING_STD)
    if len(shape) == 1:
        return torch.ones(shape)
    # Close to DeiT's 0.02 at its widths, and large enough for narrow models to learn quickly.
    bound = math.prod(shape[1:]) ** -0.5
    return torch.empty(shape).uniform_(-bound, bound)


def _drop_path(branch: Tensor, rate: float) -> Tensor:
    keep = branch.new_empty((len(branch),) + (1,) * (branch.dim() - 1)).bernoulli_(1 - rate)
    return branch * keep.div_(1 - rate)


class Network(nn.Module, ABC):
    """Holds the parameters of the subnet `largest`. Smaller subnets read their leading slices."""

    def __init__(
        self,
        family: Family,
        largest: Subnet,
        preprocessing: Preprocessing | None,
        class_names: Sequence[str] | None,
    ) -> None:
        super().__init__()
        if not isinstance(family, Family):
            raise S4Error(f"a family such as s4ext.ViT(...) is needed, not {family!r}")
        halves = (0.5,) * family.in_chans
        preprocessing = preprocessing or Preprocessing(family.image_size, halves, halves)
        channels, size = len(preprocessing.mean), preprocessing.image_size
        if (channels, size) != (family.in_chans, family.image_size):
            raise S4Error(
                f"the preprocessing gives {channels} channels at {size} px, but the family takes "
                f"{family.in_chans} at {family.image_size} px"
            )
        if class_names is not None and len(class_names) != family.num_classes:
            raise S4Error(f"{len(class_names)} class names for {family.num_classes} classes")
        self.family = family
        self.preprocessing = preprocessing
        self.class_names = None if class_names is None else tuple(map(str, class_names))
        for step in family.steps(largest):
            for name, shape in step.shapes().items():
                self._add_parameter(name, _initial(name, shape))

    @abstractmethod
    def steps(self, subnet: Subnet) -> tuple[Step, ...]:
        """The subnet's steps. Raises `S4Error` if these weights do not hold it."""

    @property
    @abstractmethod
    def typical_subnet(self) -> Subnet:
        """One that stands for the rest when a back end is timed."""

    def no_weight_decay(self) -> set[str]:
        """Tokens and position tables, as timm's optimisers expect them."""
        names = (name for name, _ in self.named_parameters())
        return {name for name in names if not name.endswith((".weight", ".bias"))}

    def check_images(self, images: Tensor) -> None:
        if not isinstance(images, Tensor):
            raise S4Error(f"images must be a tensor, not {type(images).__name__}")
        if images.dtype != torch.uint8 and not images.is_floating_point():
            raise S4Error(f"images must be uint8, or floats once normalised, not {images.dtype}")
        channels, size = self.family.in_chans, self.family.image_size
        if images.dtype == torch.uint8:
            fits = images.dim() == 4 and images.shape[1] == channels and 0 not in images.shape[2:]
            expected = f"uint8 images must have the shape [images, {channels}, height, width]"
        else:
            fits = images.shape[1:] == (channels, size, size)
            expected = f"float images must have the shape [images, {channels}, {size}, {size}]"
        if not fits:
            raise S4Error(f"{expected}, not {list(images.shape)}")

    def to_input(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        """The first step's input: checked, preprocessed if uint8, and cast."""
        self.check_images(images)
        return (self.preprocessing(images) if images.dtype == torch.uint8 else images).to(dtype)

    def _add_parameter(self, name: str, value: Tensor) -> None:
        *path, leaf = name.split(".")
        module: nn.Module = self
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, nn.Parameter(value))

    def _run(self, steps: Sequence[Step], images: Tensor, drop_path: float) -> Tensor:
        if not 0 <= drop_path < 1:
            raise S4Error(f"drop_path must be at least 0 and below 1, not {drop_path}")
        weights = LiveWeights(self)
        x = self.to_input(images, next(self.parameters()).dtype)
        rates = self._drop_rates(steps, drop_path) if self.training and drop_path else {}
        for step in steps:
            if isinstance(step, Branch) and rates.get(step):
                (branch,) = step.run_siblings(PYTORCH, weights, x, [step.size], add_input=False)
                x = x + _drop_path(branch, rates[step])
            else:
                x = step.run(PYTORCH, weights, x)
        return x

    @staticmethod
    def _drop_rates(steps: Sequence[Step], last_rate: float) -> dict[Step, float]:
        """Rates that rise evenly from zero at the first branch."""
        branches = [step for step in steps if isinstance(step, Branch)]
        return {step: last_rate * i / max(len(branches) - 1, 1) for i, step in enumerate(branches)}

    def _adopt(self, tensors: dict[str, Tensor]) -> None:
        """Take a copy of each tensor's leading slice as the parameter of that name."""
        copies = {
            name: leading(tensors[name].detach(), *parameter.shape).clone(
                memory_format=torch.contiguous_format
            )
            for name, parameter in self.named_parameters()
        }
        self.load_state_dict(copies, assign=True)

    def _description(self) -> dict[str, Any]:
        return {
            "family": self.family.to_dict(),
            "preprocessing": asdict(self.preprocessing),
            "class_names": self.class_names,
        }

"""What a supernet and a plain model share: named parameters, and running steps on them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from s4ext.errors import S4Error
from s4ext.families import Family
from s4ext.ops.operands import Layer
from s4ext.ops.operators import Operators
from s4ext.ops.pytorch import PYTORCH, leading
from s4ext.ops.training import training_operators
from s4ext.preprocessing import Levels, Preprocessing
from s4ext.seen import Seen
from s4ext.space import Subnet
from s4ext.steps.front_end import Features
from s4ext.steps.refit import Refit
from s4ext.steps.slices import Parameters, Slice
from s4ext.steps.step import Branch, SideOutputs, Step, first_token_steps, is_norm, widest_sides
from s4ext.steps.stream import Stream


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

    def sliced(self, layer: Slice | Refit) -> Layer:
        return layer(self.tensor)

    @property
    def training(self) -> bool:
        return self._module.training


def _with_dropped(x: Tensor | Stream, branch: Tensor | Stream, rate: float) -> Any:
    """The stream plus a branch that some images drop. The branch may hold only the first token."""
    from timm.layers import drop_path  # Late, since timm takes seconds.

    tokens, stream = Stream.of(x).tokens, Stream.of(branch)
    added = drop_path(stream.tokens, rate, training=True)
    kept = tokens if tokens.shape[1] == added.shape[1] else tokens[:, :1]
    return stream.passed_on(kept + added, stream.keys)


class WeightSizes(NamedTuple):
    """The elements that an evaluator plans its memory by."""

    total: int
    """The parameters, and the layers that are sliced for each width."""
    largest: int
    refitted: int
    """The whole weights of the layers that are refitted."""
    solve: int
    """A bound on the temporaries of one refit."""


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
        own = family.preprocessing()
        statistics = own or ((0.5,) * family.in_chans,) * 2
        preprocessing = preprocessing or replace(
            Preprocessing(family.image_size, *statistics), is_assumed=not own
        )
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
        steps = family.steps(largest)
        self.front_end = family.front_end(largest)
        for step in steps:
            for name, shape in step.shapes().items():
                module, leaf = self._place(name)
                module.register_parameter(leaf, nn.Parameter(step.initial(name, shape)))
            for name, shape in step.statistics().items():
                module, leaf = self._place(name)
                module.register_buffer(leaf, step.initial(name, shape))

    @abstractmethod
    def steps(self, subnet: Subnet) -> tuple[Step, ...]:
        """The steps of `subnet`. Raises `S4Error` if these weights do not hold it."""

    @property
    @abstractmethod
    def covering_subnets(self) -> Sequence[Subnet]:
        """The largest of each width, which between them read every slice."""

    @cached_property
    def weight_sizes(self) -> WeightSizes:
        steps = {step for subnet in self.covering_subnets for step in self.steps(subnet)}
        sizes = [parameter.numel() for parameter in self.parameters()]
        sizes += [each.elements for each in {each for step in steps for each in step.slices()}]
        refits, parameter = self.refit_sizes(steps), LiveWeights(self).tensor
        whole = {each.name: parameter(f"{each.name}.weight").numel() for each in refits}
        matrices = [parameter(name).numel() for each in refits for name in each.statistics()]
        solve = 4 * (max(whole.values(), default=0) + max(matrices, default=0))
        return WeightSizes(sum(sizes), max(sizes), sum(whole.values()), solve)

    @cached_property
    def branch_layers(self) -> dict[str, str | None]:
        """The `Branch.layers` of all its subnets."""
        steps = {step for subnet in self.covering_subnets for step in self.steps(subnet)}
        return dict(each for s in steps if isinstance(s, Branch) for each in s.layers().items())

    def refit_sizes(self, steps: Iterable[Step]) -> dict[Refit, int]:
        """The elements of each layer that these steps refit."""
        parameter = LiveWeights(self).tensor
        return {each: each.elements(parameter) for step in steps for each in step.refits()}

    def record_training(self, seen: Seen | None, levels: Levels | None) -> None:
        """Note the images that it has `seen` in training, and their `levels`, where known."""
        if levels:
            self.preprocessing = replace(self.preprocessing, levels=levels)
        if seen:
            self.record_uint8_training()

    def record_uint8_training(self) -> None:
        """From here on, its weights expect its own normalisation."""
        if self.preprocessing.is_assumed:
            self.preprocessing = replace(self.preprocessing, is_assumed=False)

    def no_weight_decay(self) -> set[str]:
        """Norms, tokens and position tables, as timm's optimisers expect them."""
        names = (name for name, _ in self.named_parameters())
        return {name for name in names if is_norm(name) or not name.endswith((".weight", ".bias"))}

    def check_images(self, images: Tensor) -> None:
        """Raise `S4Error` unless `images` have a shape and a type that it takes."""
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
        """The `images` normalised: checked, preprocessed if uint8, and cast to `dtype`."""
        self.check_images(images)
        return (self.preprocessing(images) if images.dtype == torch.uint8 else images).to(dtype)

    def first_input(self, images: Tensor, dtype: torch.dtype, native: bool = False) -> Tensor:
        """The first step's input in `dtype`. No image's depends on the other `images`.

        `native` lets a front end use the kernels.
        """
        x = self.to_input(images, dtype)
        if self.front_end is None:
            return x
        return self.front_end.natively(x) if native else self.front_end.in_groups(x)

    def _place(self, name: str) -> tuple[nn.Module, str]:
        """The submodule that holds this name, made if need be, and the name within it."""
        *path, leaf = name.split(".")
        module: nn.Module = self
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        return module, leaf

    def _run(
        self, steps: Sequence[Step], images: Tensor | Features, drop_path: float, fused: bool
    ) -> Tensor:
        if not 0 <= drop_path < 1:
            raise S4Error(f"drop_path must be at least 0 and below 1, not {drop_path}")
        weight = next(self.parameters())
        if isinstance(images, Features):
            first = images.tensor
        else:
            first = self.to_input(images, weight.dtype)
            first = first if self.front_end is None else self.front_end(first)
        if not fused:
            return self._run_on(PYTORCH, steps, first, drop_path, [False] * len(steps))
        with training_operators(weight, first) as (ops, x):
            return self._run_on(ops, steps, x, drop_path, first_token_steps(steps))

    def _run_on(
        self,
        ops: Operators,
        steps: Sequence[Step],
        first: Tensor,
        drop_path: float,
        narrow: Sequence[bool],
    ) -> Tensor:
        """`narrow` says of each step whether to compute its first token alone."""
        weights = LiveWeights(self)
        sides = SideOutputs(widest_sides(steps), lambda side: side.run(ops, weights, first))
        x = first
        rates = self._drop_rates(steps, drop_path) if self.training and drop_path else {}
        for step, is_narrow in zip(steps, narrow, strict=True):
            given = sides.with_input(step, x)
            rate = rates.get(step) if rates else None
            if not (isinstance(step, Branch) and (rate or is_narrow)):
                x = step.run(ops, weights, given)
                continue
            (out,) = step.run_siblings(
                ops, weights, given, [step.size], first_token_only=is_narrow, add_input=not rate
            )
            x = _with_dropped(x, out, rate) if rate else out
        return x

    @staticmethod
    def _drop_rates(steps: Sequence[Step], last_rate: float) -> dict[Step, float]:
        """Rates that rise evenly from zero at the first branch."""
        branches = [step for step in steps if isinstance(step, Branch)]
        return {step: last_rate * i / max(len(branches) - 1, 1) for i, step in enumerate(branches)}

    def _adopt(self, tensors: dict[str, Tensor]) -> None:
        """Take a copy of each tensor's leading slice as the parameter or statistic of that name."""
        copies = {
            name: leading(tensors[name].detach(), *parameter.shape).clone(
                memory_format=torch.contiguous_format
            )
            for name, parameter in self.state_dict().items()
        }
        self.load_state_dict(copies, assign=True)

    def _description(self) -> dict[str, Any]:
        return {
            "family": self.family.to_dict(),
            "preprocessing": asdict(self.preprocessing),
            "class_names": self.class_names,
        }

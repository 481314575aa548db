"""Muon on the slices that a step has used, and AdamW on what is no layer's matrix.

The arithmetic is that of `torch.optim.Muon` with `match_rms_adamw`, so one rate serves both.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from s4ext.ops.pytorch import leading
from s4ext.ops.training import multiplies_in_bf16, runs_natively
from s4ext.space import Subnet
from s4ext.steps.slices import Filters
from s4ext.steps.step import Step, is_norm
from s4ext.supernet.network import Network
from s4ext.training.in_use import slices_in_use
from s4ext.training.recipe import Recipe

MOMENTUM = 0.85
ADAM_BETAS = 0.9, 0.99
_ADAM_RMS = 0.2
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_LEAST_NORM, _ADAM_EPS = 1e-7, 1e-8


def orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz on [matrix, short side, long side]: singular values end up near 1."""
    a, b, c = _QUINTIC
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = matrices / norms.clamp_(min=_LEAST_NORM)
    for _ in range(_ITERATIONS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def each_orthogonalised(matrices: Sequence[Tensor], bf16: bool) -> Sequence[Tensor]:
    """The same for contiguous matrices of any shapes, which it may overwrite."""
    if runs_natively(matrices[0], bf16):
        options = *_QUINTIC, _ITERATIONS, _LEAST_NORM, multiplies_in_bf16(bf16)
        torch.ops.s4ext.newton_schulz(matrices, *options)
        return matrices
    results = [each.T if len(each) > each.shape[1] else each for each in matrices]
    by_shape = defaultdict(list)
    for index, wide in enumerate(results):
        by_shape[wide.shape].append(index)
    for alike in by_shape.values():
        batch = torch.stack([results[index] for index in alike])
        for i, own in zip(alike, orthogonalised(batch.bfloat16() if bf16 else batch), strict=True):
            results[i] = own if own.shape == matrices[i].shape else own.T
    return results


def output_dimensions(steps: Iterable[Step]) -> dict[str, int]:
    """The weights that Muon trains, and how many leading dimensions of each are its rows."""
    found = {}
    for step in steps:
        layers = {f"{layer.name}.weight": layer for layer in step.slices()}
        for name, shape in step.shapes().items():
            layer = layers.get(name)
            is_matrix = name.endswith(".weight") and len(shape) > 1 and not is_norm(name)
            if is_matrix and name != "head.weight" and not isinstance(layer, Filters):
                found[name] = len(layer.outputs) if layer else 1
    return found


class _Used(NamedTuple):
    name: str
    weight: Tensor
    gradient: Tensor


class SlicedMuon:
    """Outside the slices in use nothing changes: no weight, and no moment.

    The rate rises and then falls, both linearly.
    """

    def __init__(self, network: Network, recipe: Recipe, total_steps: int, bf16: bool) -> None:
        self._network, self._recipe, self._total_steps = network, recipe, total_steps
        self._parameters, self._bf16 = dict(network.named_parameters()), bf16
        steps = {step for subnet in network.covering_subnets for step in network.steps(subnet)}
        self._output_dimensions, named = output_dimensions(steps), slices_in_use(steps, {})
        # Such as a user's adapters, or what pruning puts in a weight's place.
        self._added = {n: own.shape for n, own in self._parameters.items() if n not in named}
        self._undecayed = network.no_weight_decay()
        self._undecayed |= {name for name, own in self._parameters.items() if own.dim() < 2}
        self.state = {own: self._first_state(name) for name, own in self._parameters.items()}

    def _first_state(self, name: str) -> dict[str, Tensor]:
        parameter = self._parameters[name]
        if name in self._output_dimensions:
            return {"momentum": torch.zeros_like(parameter)}
        moments = {moment: torch.zeros_like(parameter) for moment in ("exp_avg", "exp_avg_sq")}
        return moments | {"step": parameter.new_zeros((), dtype=torch.float32)}

    @torch.no_grad()
    def step(self, number: int, subnets: Sequence[Subnet]) -> float:
        """Spends the gradients that `subnets` have left. Returns the rate of step `number`."""
        steps = (step for subnet in subnets for step in self._network.steps(subnet))
        used = [
            _Used(name, leading(parameter, *shape), leading(parameter.grad, *shape))
            for name, shape in (self._added | slices_in_use(steps, self._parameters)).items()
            if (parameter := self._parameters.get(name)) is not None and parameter.grad is not None
        ]
        gradients, rate = [each.gradient for each in used], self._rate(number)
        if most := self._recipe.clip_grad:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            torch._foreach_mul_(gradients, (most / (norm + 1e-6)).clamp_(max=1))
        if decayed := [each.weight for each in used if each.name not in self._undecayed]:
            torch._foreach_mul_(decayed, 1 - rate * self._recipe.weight_decay)
        if matrices := [each for each in used if each.name in self._output_dimensions]:
            self._muon(matrices, rate)
        if others := [each for each in used if each.name not in self._output_dimensions]:
            self._adam(others, rate)
        for parameter in self._parameters.values():
            parameter.grad = None
        return rate

    def _rate(self, number: int) -> float:
        total = self._total_steps
        rising = int(self._recipe.warmup * total)
        return self._recipe.lr * min(
            (number + 1) / (rising + 1), (total - number) / (total - rising)
        )

    def _moments(self, moment: str, used: Sequence[_Used]) -> list[Tensor]:
        return [leading(self.state[self._parameters[n]][moment], *own.shape) for n, own, _ in used]

    def _muon(self, used: Sequence[_Used], rate: float) -> None:
        gradients, momenta = [each.gradient for each in used], self._moments("momentum", used)
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        # Weights may lie with their channels last.
        ahead = [each.contiguous() for each in torch._foreach_lerp(gradients, momenta, MOMENTUM)]
        matrices = [
            direction.view(math.prod(weight.shape[: self._output_dimensions[name]]), -1)
            for (name, weight, _), direction in zip(used, ahead, strict=True)
        ]
        for (_, weight, _), update in zip(
            used, each_orthogonalised(matrices, self._bf16), strict=True
        ):
            scale = rate * _ADAM_RMS * math.sqrt(max(update.shape))
            weight.sub_(update.view(weight.shape), alpha=scale)

    def _adam(self, used: Sequence[_Used], rate: float) -> None:
        _, weights, gradients = zip(*used, strict=True)
        slices = weights, self._moments("exp_avg", used), self._moments("exp_avg_sq", used)
        # The fused kernel ignores strides, so the few slices with gaps go through copies.
        dense = [[each.contiguous() for each in own] for own in slices]
        adamw(
            dense[0],
            [each.contiguous() for each in gradients],
            dense[1],
            dense[2],
            [],
            [self.state[self._parameters[each.name]]["step"] for each in used],
            fused=True,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=rate,
            weight_decay=0,
            eps=_ADAM_EPS,
            maximize=False,
        )
        for own, copies in zip(slices, dense, strict=True):
            for target, copy in zip(own, copies, strict=True):
                if copy is not target:
                    target.copy_(copy)

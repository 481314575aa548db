"""Runs a network one step at a time, with no gradients, to look at what passes between steps."""

from __future__ import annotations

import torch
from torch import Tensor

from s4ext.evaluation.weights import PreparedWeights
from s4ext.ops.kernels import Kernels
from s4ext.ops.pytorch import PYTORCH
from s4ext.refitting.moments import TokenSample
from s4ext.steps.mlp import Mlp
from s4ext.steps.step import Step
from s4ext.steps.units import Refittable
from s4ext.supernet.network import Network

_ELEMENTS_A_BATCH = 2**20


class Runner:
    """It reads each weight once, on first use. A GPU runs PyTorch, which needs no check first."""

    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        self.plain = PreparedWeights(network, PYTORCH, dtype)
        on_cpu = next(network.parameters()).is_cpu
        self._fast = PreparedWeights(network, Kernels(), dtype) if on_cpu else self.plain

    def run(self, step: Step, x: Tensor) -> Tensor:
        return step.run(self._fast.ops, self._fast, x.to(self._fast.dtype))

    def inner(self, step: Refittable, x: Tensor, sample: TokenSample) -> Tensor:
        """What the writer reads, for these tokens."""
        if isinstance(step, Mlp):
            return step.inner(self.plain, sample(x))
        return sample(step.inner(self.plain, x))


def batch_size(steps: tuple[Step, ...]) -> int:
    """Even, since the attention kernel gives each thread whole images."""
    largest = max(step.output_elements for step in steps)
    return 2 * min(max(_ELEMENTS_A_BATCH // largest // 2, 4), 32)

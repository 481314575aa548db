"""The calls of cases.py with their layers in int8."""

import copy
import itertools

import torch
import torch.nn.functional as F

from s4ext.ops.int8 import Int8Reference
from s4ext.ops.operands import Layer
from s4ext.ops.pytorch import PYTORCH
from tests import targets


def reference_for(target):
    return Int8Reference(signed=target.kind in ("emulator", "gpu"))


def in_int8(case, which=(True,)):
    """Makes the case's layers int8, or those that `which` marks, as slices of wider ones."""

    class Quantised(type(case)):
        def run(self, *arguments, **options):
            self.marks = itertools.cycle(which)
            return super().run(*arguments, **options)

        def check(self):
            check(self)

        def layer(self, weight, bias):
            if self.target.kernels is PYTORCH or not next(self.marks):
                return super().layer(weight, bias)
            # The largest value lies outside the slice, so a row's scale is one for all cuts.
            stored = F.pad(weight.float(), (0, 5), value=4.5 * self.x.shape[-1] ** -0.5)
            stored = F.pad(stored, (0, 0, 0, 3), value=torch.nan)
            smoothing = F.pad(1 - torch.arange(weight.shape[1]) % 7 / 10, (0, 5), value=1)
            quantised = self.target.kernels.prepare_int8(stored.to(self.target.device), smoothing)
            return Layer(quantised, None if bias is None else self.embed(bias))

    case.__class__ = Quantised
    return case


def run_on(case, kernels, dtype, **options):
    other = copy.copy(case)
    other.target, other.layout = targets.Target("pytorch", dtype, kernels), "prepared"
    return other.run(**options)


def check(case, **options):
    """As near to float64 as the reference is. In fp32 few codes differ from the reference's."""
    dtype = case.target.dtype
    results = (
        case.run(**options),
        run_on(case, reference_for(case.target), dtype, **options),
        run_on(case, PYTORCH, torch.float64, **options),
    )
    lists = ([each] if torch.is_tensor(each) else each for each in results)
    for out, expected, exact in zip(*lists, strict=True):
        allowed = (expected - exact).norm() + 1e-5 * exact.norm()
        assert allowed < 0.1 * exact.norm()
        assert (out.cpu() - exact).norm() <= 1.2 * allowed
        if dtype == torch.float32:
            assert (out - expected).norm() <= 0.3 * allowed

"""Two ways to do one job, timed in turns so that a busy moment costs both alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

import torch
from torch import Tensor

from s4ext.errors import BackendError
from s4ext.evaluation.timing import seconds
from s4ext.ops.tolerance import allowed_error, largest_error

_GEMM_SIZE = {"cpu": 2048, "cuda": 8192}


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    backend: str = "native"


@dataclass(frozen=True)
class Side:
    work: Callable[[], object]
    units: float
    """How many of the contest's units one `work()` stands for."""
    flops: float
    """The arithmetic in matrix multiplications that one `work()` executes."""


@dataclass(frozen=True)
class Row:
    """Medians over the rounds. Rates are in `unit` a second."""

    name: str
    unit: str
    against: str
    rate: float
    baseline_rate: float
    ratio: float
    ratios: list[float]
    """One for each round."""
    arithmetic_saved: float
    """The baseline's arithmetic for a unit over ours: what sharing gains."""
    share_of_product: float
    """The share of peak matrix-multiply rate: what the kernels gain."""
    baseline_share_of_product: float
    product_gflops: float
    details: dict[str, object]


def large_gemm(setting: Setting) -> Side:
    """Its rate stands for the peak."""
    size = _GEMM_SIZE[setting.device.type]
    generator = torch.Generator(setting.device).manual_seed(0)
    a = torch.randn(size, size, generator=generator, device=setting.device, dtype=setting.dtype)
    out = torch.mm(a, a)
    return Side(lambda: torch.mm(a, a, out=out), 1, 2 * size**3)


def require_agreement(name: str, ours: Tensor, theirs: Tensor, exact: Tensor) -> None:
    """The tolerance rule, with `theirs` as PyTorch's result and `exact` as its float64 twin."""
    error, allowed = largest_error(ours, exact), allowed_error(theirs, exact, theirs.dtype)
    if not error <= allowed:
        raise BackendError(
            f"{name}: the two sides disagree, so neither was timed (the error is {error:.3g}, "
            f"and {allowed:.3g} is allowed). `s4ext doctor` checks each kernel"
        )


@dataclass
class Contest:
    """Both sides have been checked against each other and warmed up."""

    name: str
    unit: str
    against: str
    setting: Setting
    ours: Side
    baseline: Side
    details: dict[str, object] = field(default_factory=dict)
    _baseline_seconds: list[float] = field(default_factory=list, init=False)
    _peak_rates: list[float] = field(default_factory=list, init=False)

    def time_baseline(self) -> None:
        """The first half of a round."""
        device, gemm = self.setting.device, large_gemm(self.setting)
        self._peak_rates.append(gemm.flops / min(seconds(gemm.work, device) for _ in range(2)))
        self._baseline_seconds.append(seconds(self.baseline.work, device))

    def time_ours(self) -> float:
        return seconds(self.ours.work, self.setting.device)

    def run(self, rounds: int) -> Row:
        our_seconds = []
        for _ in range(rounds):
            self.time_baseline()
            our_seconds.append(self.time_ours())
        return self.row(our_seconds)

    def row(self, our_seconds: Sequence[float]) -> Row:
        ours, baseline, peak = self.ours, self.baseline, median(self._peak_rates)
        our_median, baseline_median = median(our_seconds), median(self._baseline_seconds)
        ratios = [
            ours.units / own / (baseline.units / other)
            for own, other in zip(our_seconds, self._baseline_seconds, strict=True)
        ]
        return Row(
            self.name,
            self.unit,
            self.against,
            rate=ours.units / our_median,
            baseline_rate=baseline.units / baseline_median,
            ratio=median(ratios),
            ratios=ratios,
            arithmetic_saved=baseline.flops / baseline.units / (ours.flops / ours.units),
            share_of_product=ours.flops / our_median / peak,
            baseline_share_of_product=baseline.flops / baseline_median / peak,
            product_gflops=peak / 1e9,
            details=self.details,
        )

"""Two ways to do one job, timed in turns so that a busy moment costs both alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

import torch
from torch import Tensor

from s4ext.bench.agreement import disagreement
from s4ext.errors import BackendError
from s4ext.evaluation.timing import seconds

_GEMM_SIZE = {"cpu": 2048, "cuda": 8192}


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    backend: str = "native"
    int8: bool = False
    """Whether the evaluator runs in int8. The images and PyTorch stay in `dtype`."""

    @property
    def our_dtype(self) -> torch.dtype:
        return torch.int8 if self.int8 else self.dtype


@dataclass(frozen=True)
class Side:
    work: Callable[[], object]
    units: float
    """How many of the contest's units one `work()` stands for."""
    flops: float
    """The arithmetic in matrix multiplications that one `work()` executes."""
    int8: bool = False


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
    """The peak in our type. Each side's share is of the peak in its own."""
    details: dict[str, object]


def large_gemm(setting: Setting) -> Side:
    """Its rate stands for the peak."""
    size = _GEMM_SIZE[setting.device.type]
    generator = torch.Generator(setting.device).manual_seed(0)
    a = torch.randn(size, size, generator=generator, device=setting.device, dtype=setting.dtype)
    if setting.int8:
        a = (32 * a).clamp(-127, 127).to(torch.int8)
        sums = torch._int_mm(a, a.T)
        return Side(lambda: torch._int_mm(a, a.T, out=sums), 1, 2 * size**3)
    out = torch.mm(a, a)
    return Side(lambda: torch.mm(a, a, out=out), 1, 2 * size**3)


def _peak_rate(setting: Setting) -> float:
    gemm = large_gemm(setting)
    return gemm.flops / min(seconds(gemm.work, setting.device) for _ in range(2))


def require_agreement(
    name: str, ours: Tensor, theirs: Tensor, exact: Tensor, dtype: torch.dtype
) -> None:
    """`ours` is from `dtype`. `theirs` is PyTorch's result, and `exact` its float64 twin."""
    if reason := disagreement(ours, theirs, exact, dtype):
        raise BackendError(
            f"{name}: the two sides disagree, so neither was timed ({reason}). "
            "`s4ext doctor` checks each kernel"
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
    _float_peaks: list[float] = field(default_factory=list, init=False)
    _int8_peaks: list[float] = field(default_factory=list, init=False)

    def time_baseline(self) -> None:
        """The first half of a round."""
        self._float_peaks.append(_peak_rate(replace(self.setting, int8=False)))
        if self.setting.int8:
            # On some CPUs PyTorch has only a slow loop for integers.
            self._int8_peaks.append(max(_peak_rate(self.setting), self._float_peaks[-1]))
        self._baseline_seconds.append(seconds(self.baseline.work, self.setting.device))

    def time_ours(self) -> float:
        return seconds(self.ours.work, self.setting.device)

    def run(self, rounds: int) -> Row:
        our_seconds = []
        for _ in range(rounds):
            self.time_baseline()
            our_seconds.append(self.time_ours())
        return self.row(our_seconds)

    def row(self, our_seconds: Sequence[float]) -> Row:
        ours, baseline = self.ours, self.baseline
        peak, baseline_peak = (
            median(self._int8_peaks if side.int8 else self._float_peaks)
            for side in (ours, baseline)
        )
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
            baseline_share_of_product=baseline.flops / baseline_median / baseline_peak,
            product_gflops=peak / 1e9,
            details=self.details,
        )

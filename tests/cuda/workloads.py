"""Small ragged calls that together reach every kernel on the emulator's cards."""

from functools import partial

import torch

from tests import emulator
from tests.ops.cases import (
    AttendCase,
    AttentionCase,
    BiasCase,
    Case,
    DepthwiseCase,
    LinearCase,
    MergeCase,
    MlpCase,
    SizedAttendCase,
    ThinCase,
    WindowCase,
    normalised,
)
from tests.ops.int8_cases import in_int8
from tests.reference import assert_within_tolerance

# One width for each variant of the fused MLP.
FUSED_MLP_WIDTHS = [54, 100, 192, 216, 320, 384, 448]


class NormCase(Case):
    def __init__(self, target, groups, rows, width, *, normed=True, **case):
        super().__init__(target, **case)
        self.x = self.random(groups, rows, width, shift=1.0)
        self.affine = self.random_norm(width) if normed else None

    def run(self):
        return self.target.kernels.norm(self.input(self.x), self.norm(self.affine))

    def expected(self, dtype):
        return normalised(self.x.to(dtype), self.affine).mean(1)

    def check(self):
        assert_within_tolerance(self.run(), self.expected, self.target.dtype)


def _call(case, *sizes, **options):
    return lambda target, **more: case(target, *sizes, **options, **more)


def _int8(workload):
    return lambda target, **more: in_int8(workload(target, **more))


_linear, _norm, _mlp, _attention = (
    partial(_call, case) for case in (LinearCase, NormCase, MlpCase, AttentionCase)
)
_windows, _attend, _depthwise = (
    partial(_call, case) for case in (WindowCase, AttendCase, DepthwiseCase)
)

# Each is deep enough for its pipeline to wrap around. Call one with a target to get its case.
WORKLOADS = {
    "small tiles": _linear(70, 330, 20, residual_rows=7),
    "large tiles": _linear(130, 270, 70),
    "norm and product": _linear(130, 200, 210, fused=True),
    "misaligned": _linear(9, 54, 75, fused=True, residual_rows=3, layout="misaligned"),
    "row norm": _norm(37, 1, 70),
    "mean norm": _norm(2, 70, 300),
    "mean": _norm(2, 7, 30, normed=False),
    "bias": _call(BiasCase, 5, 21, layout="misaligned"),
    "gated and refitted": _mlp(9, 24, [5, 19], activation="silu", gated=True, refit=True),
    "normed heads, refitted": _attention(1, 9, 24, [1, 2], 12, qk_norm=True, refit=True),
    **{f"mlp {width}": _mlp(20, width, [45, 140]) for width in FUSED_MLP_WIDTHS},
    "mlp of two blocks": _mlp(200, 64, [260]),
    "head 16": _attention(2, 17, 24, [1, 2], 16),
    "head 64": _attention(1, 197, 24, [1], 64),
    "eight warps": _attention(1, 128, 24, [1], 32),
    "head 100": _attention(1, 50, 24, [1], 100),
    "grid 8x8, head 64": _attention(1, (8, 8), 24, [1, 2], 64),
    "grid 4x4, head 128": _attention(1, (4, 4), 24, [1], 128),
    "grid 2x40, head 24": _attention(1, (2, 40), 24, [1], 24),
    "grid 1x82, head 72": _attention(1, (1, 82), 24, [1], 72),
    "windows of 7, head 28": _windows(1, 9, 7, 3, 20, [1, 2], 28),
    "windows of 4, head 56": _windows(2, 5, 4, 0, 24, [1], 56, fused=False),
    "window of 14, head 32": _windows(1, 14, 14, 5, 24, [1], 32),
    "windows of 3, head 72": _windows(1, 4, 3, 1, 24, [1], 72, layout="misaligned"),
    "attend": _attend(2, 20, 200, 2, 16, layout="plain"),
    "attend, misaligned": _attend(2, 35, 9, 3, 12, layout="misaligned"),
    **{f"sizes, head {dim}": _call(SizedAttendCase, 2, 3, 70, 1, dim) for dim in (12, 64, 72)},
    "thin keys": _call(ThinCase, [1, 2], 32, 8),
    "thin keys, misaligned": _call(ThinCase, [1, 3], 20, 7, layout="misaligned"),
    "merge": _call(MergeCase, 2, 39, 20, 36, 1, 5, layout="misaligned"),
    "int8 linear": _int8(_linear(130, 401, 139, fused=True, residual_rows=13, layout="misaligned")),
    "int8 mlp": _int8(_mlp(35, 40, [45, 128, 140, 141, 300])),
    "int8 windows, head 28": _int8(_windows(1, 4, 3, 1, 20, [1, 5], 28)),
    "depthwise": _depthwise(2, 9, 72),
    "depthwise, misaligned": _depthwise(3, 2, 13, fused=False, layout="misaligned"),
}


def result(case):
    """All of a case's outputs as one tensor."""
    outputs = case.run()
    return torch.cat([each.flatten() for each in outputs]) if isinstance(outputs, list) else outputs


def record_all(target):
    """The launches of every workload on an emulated target."""
    with emulator.recording() as launches:
        for workload in WORKLOADS.values():
            assert result(workload(target)).isfinite().all()
    return launches

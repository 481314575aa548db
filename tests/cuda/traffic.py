"""Counts the bytes that operators move in the emulator, at the sizes of real models."""

from dataclasses import dataclass

import torch

from tests import emulator
from tests.ops.cases import (
    AttendCase,
    AttentionCase,
    DepthwiseCase,
    LinearCase,
    MlpCase,
    WindowCase,
)
from tests.ops.int8_cases import in_int8

WIDTH, HIDDEN, HEADS, HEAD_DIM = 384, 1536, 6, 64
ROWS = 394  # ViT-S, with two images of 197 tokens

CALLS = {
    "linear": lambda target: LinearCase(target, ROWS, WIDTH, WIDTH, residual_rows=ROWS),
    "norm and linear": lambda target: LinearCase(target, ROWS, WIDTH, 3 * WIDTH, fused=True),
    "mlp": lambda target: MlpCase(target, ROWS, WIDTH, [HIDDEN]),
    "mlp, 3 siblings": lambda target: MlpCase(target, ROWS, WIDTH, [1152, 1344, HIDDEN]),
    "attention": lambda target: AttentionCase(target, 2, 197, WIDTH, [HEADS], HEAD_DIM),
    "relative attention": lambda t: AttentionCase(t, 2, (14, 14), WIDTH, [HEADS], HEAD_DIM),
    # The third stage of Swin, and the second of Shunted.
    "window attention": lambda target: WindowCase(target, 2, 14, 7, 3, 384, [12], 32),
    "window attention, head 28": lambda target: WindowCase(target, 2, 14, 7, 3, 336, [12], 28),
    "attend": lambda target: AttendCase(target, 2, 784, 49, 2, 32),
    "depthwise": lambda target: DepthwiseCase(target, 1, 28, 1024),
}
INT8_CALLS = {
    f"{name}, int8": lambda target, call=CALLS[name]: in_int8(call(target))
    for name in ("linear", "mlp", "mlp, 3 siblings", "attention")
}


@dataclass(frozen=True)
class Traffic:
    """In bytes. `moved` counts a sector once for each launch that reads it, plus all writes."""

    launches: list[emulator.Launch]
    minimum: int  # every input and every output once, in 16 bits

    def total(self, *counts):
        return sum(getattr(launch, count) for launch in self.launches for count in counts)

    @property
    def moved(self):
        return self.total("distinct_read_bytes", "wide_written_bytes", "narrow_written_bytes")

    @property
    def requested(self):
        """With every repeated read, which the L2 cache has to serve."""
        reads = self.total("wide_read_bytes", "narrow_read_bytes")
        return reads + self.total("wide_written_bytes", "narrow_written_bytes")


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return {tensor for part in value for tensor in _tensors_in(part)}
    return {value} if isinstance(value, torch.Tensor) else set()


def measure(case):
    with emulator.recording() as launches:
        outputs = case.run()
    tensors = _tensors_in([*vars(case).values(), outputs])
    return Traffic(launches, sum(tensor.nbytes for tensor in tensors))

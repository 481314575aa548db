"""Counts the bytes that operators move in the emulator, at the sizes of ViT-S."""

from dataclasses import dataclass

import torch

from tests import emulator
from tests.ops.cases import AttentionCase, LinearCase, MlpCase

WIDTH, HIDDEN, HEADS, HEAD_DIM = 384, 1536, 6, 64
ROWS = 394  # two images of 197 tokens

CALLS = {
    "linear": lambda target: LinearCase(target, ROWS, WIDTH, WIDTH, residual_rows=ROWS),
    "norm and linear": lambda target: LinearCase(target, ROWS, WIDTH, 3 * WIDTH, fused=True),
    "mlp": lambda target: MlpCase(target, ROWS, WIDTH, [HIDDEN]),
    "mlp, 3 siblings": lambda target: MlpCase(target, ROWS, WIDTH, [1152, 1344, HIDDEN]),
    "attention": lambda target: AttentionCase(target, 2, 197, WIDTH, [HEADS], HEAD_DIM),
    "relative attention": lambda t: AttentionCase(t, 2, (14, 14), WIDTH, [HEADS], HEAD_DIM),
}


@dataclass(frozen=True)
class Traffic:
    """In bytes. `moved` counts a sector once for each launch that reads it, plus all writes."""

    launches: list[emulator.Launch]
    minimum: int  # every input and every output once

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


def _bytes_in(value):
    if isinstance(value, list | tuple):
        return sum(map(_bytes_in, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def measure(case):
    with emulator.recording() as launches:
        outputs = case.run()
    return Traffic(launches, _bytes_in([*vars(case).values(), outputs]))

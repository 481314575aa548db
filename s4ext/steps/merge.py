"""The step that merges similar tokens, as in ToMe."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.ops.matching import Matching, halves
from s4ext.ops.operators import Operators
from s4ext.steps.slices import Shape
from s4ext.steps.step import Step, Weights
from s4ext.steps.stream import Stream


def most_merged(tokens: int, prefix_tokens: int) -> int:
    """One step merges away at most half of the patches."""
    return (tokens - prefix_tokens) // 2


@dataclass(frozen=True)
class Merge(Step):
    """Follows a `keyed` attention, and averages the tokens whose keys are most alike.

    A skipped attention has no keys. The stream's first `head_dim` channels then stand in for them.

    Args:
        tokens: the rows of an image that enter.
        width: the channels of the stream.
        count: how many tokens go.
        prefix_tokens: the learned tokens, which are never merged.
        head_dim: the channels of a key.
        sized: an earlier step has merged, so the tokens come with sizes.
    """

    tokens: int
    width: int
    count: int
    _: KW_ONLY
    prefix_tokens: int
    head_dim: int
    sized: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.count <= (most := most_merged(self.tokens, self.prefix_tokens)):
            raise S4Error(
                f"cannot merge away {self.count} of {self.tokens - self.prefix_tokens} patch "
                f"tokens in one block: the limit is half of them, {most}"
            )

    def shapes(self) -> dict[str, Shape]:
        return {}

    @property
    def _pairs(self) -> int:
        return math.prod(map(len, halves(self.tokens, self.prefix_tokens)))

    @property
    def macs(self) -> int:
        return self._pairs * self.head_dim

    @property
    def output_elements(self) -> int:
        return (self.tokens - self.count) * (self.width + 1)

    @property
    def scratch_elements(self) -> int:
        """PyTorch's temporaries are floats and ranks, of up to four 16-bit elements each."""
        return self.tokens * (8 * self.width + 6 * self.head_dim + 32) + 10 * self._pairs

    def _keys(self, stream: Stream) -> Tensor:
        if stream.keys is not None:
            return stream.keys
        first = stream.tokens[..., : self.head_dim]
        missing = self.head_dim - first.shape[2]
        return F.pad(first, (0, missing)) if missing else first

    def matching(self, x: Tensor | Stream) -> Matching:
        """Which tokens merge, computed in PyTorch."""
        return Matching.of(self._keys(Stream.of(x)), self.prefix_tokens, self.count)

    def run(self, ops: Operators, weights: Weights, x: Tensor | Stream) -> Any:
        stream = Stream.of(x)
        keys, prefix = self._keys(stream), self.prefix_tokens
        return Stream(*ops.merge(stream.tokens, keys, prefix, self.count, token_sizes=stream.sizes))

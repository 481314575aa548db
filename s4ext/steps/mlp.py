"""The pre-norm MLP step, which any family of token models can use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from s4ext.ops.operators import Operators
from s4ext.steps.step import Weights, norm_of
from s4ext.steps.stream import Stream
from s4ext.steps.units import Refittable


@dataclass(frozen=True, kw_only=True)
class Mlp(Refittable):
    """Adds fc2(activation(fc1(norm2(x)))) to x.

    Args:
        block: the prefix of its parameters' names, such as "blocks.0".
        tokens: the rows of an image.
        width: the channels of the stream.
        units: the hidden channels.
        eps: of the norm.
        activation: "gelu", "gelu_tanh", "quick_gelu" or "silu".
        gated: fc1 has two rows for each channel, and the second multiplies the activated first.
        refit: refit both layers to the width and the units, in place of slicing them.
        sized: an earlier step has merged tokens, whose sizes pass through this one.
    """

    activation: str = "gelu"
    gated: bool = False

    @property
    def norm(self) -> str:
        return f"{self.block}.norm2"

    @property
    def reader(self) -> str:
        return f"{self.block}.mlp.fc1"

    @property
    def writer(self) -> str:
        return f"{self.block}.mlp.fc2"

    @property
    def unit(self) -> int:
        return 1

    @property
    def _rows(self) -> int:
        return (1 + self.gated) * self.size

    @property
    def macs(self) -> int:
        return self.tokens * self.first_token_macs

    @property
    def first_token_macs(self) -> int:
        return self.width * (self._rows + self.size)

    @property
    def scratch_elements(self) -> int:
        temporaries = 2 * self._rows + (self.activation == "quick_gelu") * self.size
        return self.tokens * (2 * self.width + temporaries)

    def reads_first_token_only(self, first_token_only: bool) -> bool:
        return first_token_only

    def run_siblings(
        self,
        ops: Operators,
        weights: Weights,
        x: Tensor | Stream,
        sizes: Sequence[int],
        *,
        first_token_only: bool = False,
        add_input: bool = True,
    ) -> list[Tensor]:
        stream = Stream.of(x)
        outs = ops.mlp(
            stream.tokens[:, :1] if first_token_only else stream.tokens,
            *self._layers(weights, sizes),
            sizes,
            norm=norm_of(weights, self.norm, self.eps),
            activation=self.activation,
            gated=self.gated,
            add_input=add_input,
        )
        return list(map(stream.passed_on, outs))

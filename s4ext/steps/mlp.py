"""The pre-norm MLP step, which any family of token models can use."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from s4ext.ops.operators import Operators
from s4ext.steps.slices import Shape
from s4ext.steps.step import Branch, Weights, layer_shapes, norm_of


@dataclass(frozen=True)
class Mlp(Branch):
    block: str
    tokens: int
    width: int
    hidden: int
    eps: float

    def shapes(self) -> dict[str, Shape]:
        return {
            **layer_shapes(f"{self.block}.norm2", self.width),
            **layer_shapes(f"{self.block}.mlp.fc1", self.hidden, self.width),
            **layer_shapes(f"{self.block}.mlp.fc2", self.width, self.hidden),
        }

    @property
    def macs(self) -> int:
        return self.tokens * self.first_token_macs

    @property
    def first_token_macs(self) -> int:
        return 2 * self.width * self.hidden

    @property
    def output_elements(self) -> int:
        return self.tokens * self.width

    @property
    def scratch_elements(self) -> int:
        return 2 * self.tokens * (self.width + self.hidden)

    @property
    def size(self) -> int:
        return self.hidden

    @property
    def sibling_key(self) -> Hashable:
        return replace(self, hidden=0)

    def reads_first_token_only(self, first_token_only: bool) -> bool:
        return first_token_only

    def run_siblings(
        self,
        ops: Operators,
        weights: Weights,
        x: Tensor,
        sizes: Sequence[int],
        *,
        first_token_only: bool = False,
        add_input: bool = True,
    ) -> list[Tensor]:
        return ops.mlp(
            x[:, :1] if first_token_only else x,
            weights.layer(f"{self.block}.mlp.fc1"),
            weights.layer(f"{self.block}.mlp.fc2"),
            sizes,
            norm=norm_of(weights, f"{self.block}.norm2", self.eps),
            add_input=add_input,
        )

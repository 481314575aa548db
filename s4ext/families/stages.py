"""What the four-stage families share: widths that double and maps that halve."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

from s4ext.errors import S4Error
from s4ext.families.family import Family, nearest_multiples
from s4ext.families.options import check_hidden
from s4ext.ops.library import MAX_HEAD_DIM
from s4ext.space import Value
from s4ext.space.dimension import STANDARD
from s4ext.space.values import MAX_BLOCKS

STAGES = 4
EPS = 1e-5
TRY_BY_STAGE = ". The family's option by_stage lets each stage choose more"
BY_STAGE = tuple(
    replace(STANDARD[name], scope="stage") for name in ("depth", "num_heads", "mlp_ratio")
)


@dataclass(frozen=True)
class Stage:
    index: int
    side: int
    width: int
    heads: int

    @property
    def tokens(self) -> int:
        return self.side**2

    @property
    def elements(self) -> int:
        return self.tokens * self.width

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def name(self) -> str:
        return f"layers.{self.index}"

    def block_number(self, block: int) -> int:
        """The same at every depth, whatever the earlier stages hold."""
        return self.index * MAX_BLOCKS + block


def stages(first_side: int, embed_dim: int, heads: Sequence[int]) -> list[Stage]:
    return [Stage(i, math.ceil(first_side / 2**i), embed_dim << i, heads[i]) for i in range(STAGES)]


def check_widths(
    choices: Mapping[str, Sequence[Value]], heads: Sequence[int], ratio_scale: Sequence[Value]
) -> None:
    """Each stage's heads must divide its width, into heads that the kernels take."""
    unit = math.lcm(*(own // math.gcd(own, 1 << i) for i, own in enumerate(heads)))
    widest = min(MAX_HEAD_DIM * own >> i for i, own in enumerate(heads)) // unit * unit
    listed = ", ".join(map(str, heads))
    for width in choices["embed_dim"]:
        if width > widest:
            raise S4Error(
                f"embed_dim {width} makes heads of over {MAX_HEAD_DIM} channels with {listed} "
                f"heads: the nearest that works is {widest}"
            )
        if width % unit:
            raise S4Error(
                f"embed_dim {width} does not split into the stages' {listed} heads: use a multiple "
                f"of {unit}, such as {nearest_multiples(int(width), unit)}"
            )
    if "mlp_ratio" in choices:
        check_ratios(choices, ratio_scale)


def check_ratios(choices: Mapping[str, Sequence[Value]], ratio_scale: Sequence[Value]) -> None:
    check_hidden(choices, min(scale * 2**i for i, scale in enumerate(ratio_scale)))


def check_stage_options(family: Family, by_stage: bool, head_dim: int, **unused: str) -> None:
    """`unused` has the options that `by_stage` leaves unread, each with what to do about it."""
    changed = [f.name for f in fields(family) if getattr(family, f.name) != f.default]
    if "head_dim" in changed and not by_stage:
        raise S4Error("head_dim needs by_stage: without it, a stage's heads divide its width")
    if head_dim > MAX_HEAD_DIM:
        raise S4Error(f"head_dim is at most {MAX_HEAD_DIM}, not {head_dim}")
    for name in changed:
        if by_stage and name in unused:
            raise S4Error(f"the option {name} does not go with by_stage: {unused[name]}")


def for_each_stage(name: str, values: object, count: int = STAGES) -> tuple[int, ...]:
    """An option with a positive whole number for each stage, in its stored form."""
    numbers = tuple(values) if isinstance(values, list | tuple) else ()
    if len(numbers) != count or not all(type(each) is int and each > 0 for each in numbers):
        raise S4Error(f"{name} must be {count} positive whole numbers, not {values!r}")
    return numbers

"""Which subnets each step of a supernet's training runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from s4ext.space import SearchSpace, Subnet

Sampling = Literal["anchored", "single", "sandwich"]

_WIDTH = "embed_dim"


def subnets_by_step(
    space: SearchSpace, sampling: Sampling, steps: range, seed: int
) -> Iterator[Sequence[Subnet]]:
    """`steps` are numbered from the start of the training."""
    if sampling == "sandwich":
        ends, drawn = [space.largest, space.smallest], space.sample(2 * len(steps), seed)
        return ([*ends, drawn[2 * i], drawn[2 * i + 1]] for i in range(len(steps)))
    numbered = zip(steps, space.sample(len(steps), seed), strict=True)
    return ([_anchored(space, *each) if sampling == "anchored" else each[1]] for each in numbered)


def _anchored(space: SearchSpace, step: int, drawn: Subnet) -> Subnet:
    """Uniform draws seldom reach the last channels and blocks, which then seem worth nothing."""
    if step % 4 == 1:
        return space.largest
    if step % 4 == 3 and _WIDTH in space.axes:
        return space.with_choice(drawn, _WIDTH, max(space.axes[_WIDTH]))
    return drawn

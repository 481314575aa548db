"""The image sizes and merges that a shrink may choose, and how to spread merges over the blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from s4ext.errors import S4Error
from s4ext.search.scoring import Score
from s4ext.space import SearchSpace, Subnet

SIZE, MERGES = "image_size", "merged_tokens"

Schedule = Callable[[int, float], list[int]]
"""Each block's merges, from the image's patches and a strength between 0 and 1."""

# The most sizes, the most choices of a block's merges, and the stride among the sizes of key. A
# space's choices are limited, so a larger model takes a later row.
_GRIDS = ((14, 100, 1), (14, 50, 1), (14, 50, 2), (14, 25, 2), (8, 25, 2), (8, 25, 3), (4, 16, 6))
# A block whose merge seems free may only have been lucky.
_LEAST_HARM = 1e-3
# What a token is worth, at the least and the most strength, as powers of 10 of the largest harm.
_PRICES = (-4, 4)


def token_choices(space: SearchSpace, resizes: bool, merges: bool) -> dict[str, list[Any]]:
    """The arguments of `extended`: of the dimensions asked for, those that the family can have."""
    resizes = resizes and _can_have(space, SIZE, space.family.image_size)
    merges = merges and _can_have(space, MERGES, 0)
    if not (resizes or merges):
        return {}
    *finer, coarsest = (_choices(space, resizes, merges, *grid) for grid in _GRIDS)
    for choices in finer:
        with suppress(S4Error):
            space.extended(**choices)
            return choices
    space.extended(**coarsest)
    return coarsest


def _can_have(space: SearchSpace, dimension: str, value: int) -> bool:
    try:
        space.extended(**{dimension: [value]})
    except S4Error:
        return False
    return True


def _choices(
    space: SearchSpace, resizes: bool, merges: bool, sizes: int, counts: int, key_stride: int
) -> dict[str, list[Any]]:
    patch, choices = space.family.patch_size, dict[str, list[Any]]()
    grid = space.family.image_size // patch
    # Down to a quarter of the side, which leaves a sixteenth of the patches.
    sides = range(grid, max(math.ceil(grid / 4), 2) - 1, -1)
    if resizes and len(sides) > 1:
        sides = sides[:: math.ceil(len(sides) / _GRIDS[0][0])][:sizes]
        choices[SIZE] = [patch * side for side in reversed(sides)]
    if merges and (half := grid**2 // 2):
        choices[MERGES] = [list(range(0, half + 1, half // counts + 1))] * space.largest.depth
    if choices and key_stride > 1 and "key_dim" in space.axes:
        choices["key_dim"] = sorted(space.axes["key_dim"][::-key_stride])
    return choices


def without_tokens(subnet: Subnet) -> Subnet:
    """The same weights, as a subnet of the supernet before it was extended."""
    return Subnet(**{k: v for k, v in subnet.to_dict().items() if k not in (SIZE, MERGES)})


def patches_left(patches: int, merges: Sequence[int]) -> list[int]:
    """Those of the image, and then those that leave each block."""
    left = [patches]
    for count in merges:
        left.append(left[-1] - min(count, left[-1] // 2))
    return left


def merge_harms(space: SearchSpace, score: Score) -> list[float]:
    """The divergence from merging a third of the patches in each block alone, the largest as 1."""
    whole, choices = space.largest, space.choices[MERGES]
    cuts = [
        space.with_choice(whole, f"{MERGES}.{block}", own[max(2 * (len(own) - 1) // 3, 1)])
        for block, own in enumerate(choices)
    ]
    floor, *scores = np.asarray(score([whole, *cuts]), float)
    harms = floor - np.array(scores)
    harms = np.maximum(harms / max(harms.max(), np.finfo(float).tiny), _LEAST_HARM)
    # An early merge lasts through the later blocks, so a rise with depth is taken for noise.
    above, below = np.maximum.accumulate(harms[::-1])[::-1], np.minimum.accumulate(harms)
    return list(np.sqrt(above * below).tolist())


def even_schedule(counts: Sequence[int], blocks: int) -> Schedule:
    """ToMe's: the same in every block. `counts` are a block's choices, evenly spaced from 0."""

    def merges(patches: int, strength: float) -> list[int]:
        totals = np.ceil(np.arange(blocks + 1) * strength * (patches // 2 // counts[1]))
        places = np.diff(totals).astype(int).clip(max=len(counts) - 1)
        return [counts[place] for place in places]

    return merges


def measured_schedule(counts: Sequence[int], harms: Sequence[float], power: float) -> Schedule:
    """The least harm plus a price for each token that leaves each block, by dynamic programming.

    The harm grows as a `power` of the patches that an average token has taken in.
    """

    def merges(patches: int, strength: float) -> list[int]:
        price = 10 ** np.interp(strength, (0, 1), _PRICES) / patches
        before, merged = np.arange(patches + 1)[:, None].clip(min=1), np.array(counts)
        after = before - np.minimum(merged, before // 2)
        crowding = (patches / before[:, 0] - 1) ** power
        # The more that a block merges at once, the worse are the last pairs that it must take.
        lost = (crowding[after] - crowding[before]) * (3 - 2 * after / before)
        ahead, picks = np.zeros(patches + 1), []
        for harm in reversed(harms):
            totals = harm * lost + price * after + ahead[after]
            ahead = totals.min(1)
            picks.append(totals.argmin(1))
        left, found = patches, []
        for pick in reversed(picks):
            found.append(counts[pick[left]])
            left = after[left, pick[left]]
        return found

    return merges

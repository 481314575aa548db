"""Says in a sentence why a space moved, or why it stopped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from s4ext.search.direction import Move
from s4ext.space import Direction, SearchSpace

_STOPS = {
    "no_legal_neighbor": "no neighbouring space is allowed",
    "zero_gradient": "the score does not change along any dimension",
    "no_ascent": "no allowed move should raise the score",
    "no_gain": "the most promising moves were tried, and none clearly raised the score",
    "revisit": "the best move leads back to an earlier space",
    "below_threshold": "no dimension's slope passes the threshold",
}


def reason_for(
    space: SearchSpace,
    move: Move,
    gain: Mapping[str, float],
    ruled_out: Mapping[Direction, str],
    is_tried: bool,
) -> str:
    """`is_tried` says that the move was scored before it was taken."""
    obstacle = ""
    if move.preferred and move.preferred != move.direction:
        wish = _steps(space, move.preferred)
        if move.preferred in ruled_out:
            obstacle = f"; {wish} is ruled out: {ruled_out[move.preferred]}"
        elif move.preferred in move.blocked:
            obstacle = f"; the budget does not allow {wish}"
    if move.direction is None:
        return f"Stopped, because {_STOPS[str(move.stop_reason)]}{obstacle}."
    if not any(move.direction):
        return "Stayed, to measure on more images, because no trade has clearly gained yet."
    why = "that scored highest of the trades tried within the budget"
    if not is_tried:
        axis, _ = max(zip(gain, move.direction, strict=True), key=lambda x: gain[x[0]] * x[1])
        name, _, block = axis.partition(".")
        verb = "raising" if gain[axis] > 0 else "lowering"
        place = block and f" in {space.family.declared[name].scope} {block}"
        why = f"the score gains most from {verb} {name}{place}"
    return f"Moved {_steps(space, move.direction)}, because {why}{obstacle}."


def _steps(space: SearchSpace, direction: Direction) -> str:
    """Such as "depth up and num_heads down in 3 blocks"."""
    counts = Counter(
        (*axis.partition(".")[:2], "up" if step > 0 else "down")
        for axis, step in zip(space.axes, direction, strict=True)
        if step
    )
    declared = space.family.declared
    *others, last = (
        f"{name} {way}" + (f" in {n} {declared[name].scope}{'s' * (n > 1)}" if by_block else "")
        for (name, by_block, way), n in counts.items()
    )
    return f"{', '.join(others)} and {last}" if others else last

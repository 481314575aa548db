"""The path that a space took, and why each iteration moved as it did."""

from __future__ import annotations

import math
from dataclasses import dataclass

from s4ext.pipeline.journal import Record
from s4ext.pipeline.wording import counted, decision_text, move_text, ruled_out_lines
from s4ext.report.state import Choices, RunState

Direction = dict[str, int]


@dataclass(frozen=True)
class Space:
    number: int
    choices: Choices
    arrived_by: Direction
    """Empty for the start space."""
    share_within: float | None
    """None where no iteration has measured it."""
    searched: bool


def path(run: RunState) -> list[Space]:
    visits = [(each["space"], each["share_within"]) for each in run.iterations]
    if not visits or run.iterations[-1]["direction"]:
        # A finished run searches where it ended, unless nothing fits there.
        is_empty = run.finished and run.searched != run.reached
        visits.append((run.reached, 0.0 if is_empty else None))
    arrivals: list[Direction] = [{}, *(each["direction"] for each in run.iterations)]
    # S3 can come to a space twice.
    searched = max((i for i, (own, _) in enumerate(visits) if own == run.searched), default=None)
    return [
        Space(i + 1, choices, arrivals[i], share, i == searched)
        for i, (choices, share) in enumerate(visits)
    ]


def explanation(iteration: Record) -> list[str]:
    """Sentences on where the gradient led, what stood in the way, and what followed."""
    taken, preferred = iteration["direction"], iteration["preferred"]
    sentences = []
    if preferred and preferred != taken:
        pointing = f"The gradient points to {move_text(preferred)}"
        is_blocked = preferred in iteration["blocked"]
        sentences.append(f"{pointing}, which the budget blocks." if is_blocked else f"{pointing}.")
    if taken:
        cosine = iteration["cosine"]
        angle = "" if cosine is None else f" (cosine {cosine:.2f})"
        sentences.append(f"The space moved {move_text(taken)}{angle}.")
    else:
        sentences.append(f"{decision_text(iteration).capitalize()}.")
    if iteration["stop_reason"] != "no_legal_neighbor":
        sentences.append(f"{iteration['confidence']:.0%} of bootstrap draws agree.")
    return sentences + [f"{line}." for line in ruled_out_lines(iteration)]


def blocked(iteration: Record) -> list[tuple[Direction, float, float]]:
    """The moves that the budget blocked, with the predicted gain and its error, best first."""
    gains, errors = iteration["gradient"], iteration["standard_error"]
    predicted = [
        (
            move,
            sum(step * gains[name] for name, step in move.items()),
            math.hypot(*(step * errors[name] for name, step in move.items())),
        )
        for move in iteration["blocked"]
    ]
    return sorted(predicted, key=lambda row: -row[1])


def ending(run: RunState, spaces: list[Space]) -> str:
    """How the exploration ended, or that it has not."""
    last = spaces[-1]
    if not run.explored:
        return f"The exploration is unfinished. It has come to space {last.number}."
    if not run.iterations:
        return "The run was set to stay in its start space."
    moved = f"The space made {counted(last.number - 1, 'move')}"
    if run.iterations[-1]["direction"]:
        moved += ", the most that explore.iterations allows."
    else:
        moved += f", and came to a {decision_text(run.iterations[-1])}."
    searched = next((space for space in spaces if space.searched), None)
    if searched and searched is not last:
        steps = counted(last.number - searched.number, "step")
        return f"{moved} Nothing there fits, so it backtracked {steps}, to space {searched.number}."
    return f"{moved} Nothing there fits the budget." if run.finished and not searched else moved

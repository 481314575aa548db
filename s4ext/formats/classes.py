"""Which rows of a pretrained head serve the user's classes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence


def head_rows(
    own_count: int, own: Sequence[str] | None, count: int, names: Sequence[str] | None
) -> list[int] | None:
    """A row for each class: by name if every name is known, or else by position if there are as
    many classes and their names do not speak against it. None where a new head is needed."""
    found = _rows_by_name(own or (), names or ())
    if len(set(found.values())) == count:
        return list(found.values())
    in_place = sum(position == row for position, row in found.items())
    return list(range(count)) if count == own_count and 2 * in_place >= len(found) else None


def _rows_by_name(own: Sequence[str], names: Sequence[str]) -> dict[int, int]:
    """For the position of each name that means exactly one of the model's classes, that class."""
    rows = defaultdict(set)
    for row, name in enumerate(own):
        # ImageNet's names list synonyms: "tench, Tinca tinca".
        for synonym in (name, *name.split(",")):
            rows[_plain(synonym)].add(row)
    matches = (rows[_plain(name)] for name in names)
    return {position: min(match) for position, match in enumerate(matches) if len(match) == 1}


def _plain(name: str) -> str:
    return " ".join(str(name).replace("_", " ").casefold().split())

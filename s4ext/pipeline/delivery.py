"""Chooses between the winner's retrained and inherited weights, and puts the choice in place."""

from __future__ import annotations

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from s4ext.errors import S4Error
from s4ext.evaluation import ClassAccuracy
from s4ext.pipeline import files
from s4ext.pipeline.chance import against_chance_text, beats_chance, best_of_many_beats_chance
from s4ext.pipeline.journal import Journal, Record
from s4ext.ranks import Ranks
from s4ext.supernet import Model
from s4ext.writing import replacing

RETRAINED = f"retrained/{files.MODEL}"
"""Where retrained weights are kept if the inherited ones are delivered."""

_KEY = "delivery"


@dataclass(frozen=True)
class Validated:
    """One set of the winner's weights on the validation split."""

    score: float
    found: ClassAccuracy


def inherited_is_better(inherited: Validated, retrained: Validated) -> bool:
    """With a rare class, always guessing the commonest can outscore weights that have learnt."""
    one, other = ((beats_chance(each.found), each.score) for each in (inherited, retrained))
    return one > other


def failure(inherited: Validated, retrained: Validated) -> str | None:
    """Why the run has no model worth using."""
    if best_of_many_beats_chance(inherited.found) or beats_chance(retrained.found):
        return None
    return (
        "the final model is no better than chance, as far as the validation split shows. "
        f"Retrained, it scores {against_chance_text(retrained.found)}, and the inherited weights "
        "are not clearly above that guess either. Check that the labels fit the images, and that "
        "each class has enough. Then run into another --out with more epochs or another lr, in "
        "both train and retrain"
    )


def deliver_inherited(model: Model, folder: Path, journal: Journal, ranks: Ranks) -> Record:
    """Returns what names these weights in the journal's scores."""
    path, kept = folder / files.MODEL, folder / RETRAINED
    with ExitStack() as placing:

        def write() -> str:
            if kept.exists():
                raise S4Error(f"{kept} is not from this run: move it away, and repeat the command")
            unfinished = placing.enter_context(replacing(path))
            model.save(unfinished.parent)
            return _digest(unfinished)

        def place() -> None:
            kept.parent.mkdir(exist_ok=True)
            path.replace(kept)
            placing.close()

        # The record comes before the files move, so that `undo_delivery` knows them after a kill.
        record = journal.append(_KEY, _KEY, {"sha256": ranks.from_first(write)})
        ranks.from_first(place)
    return record | {"key": files.MODEL}


def undo_delivery(folder: Path, journal: Journal, ranks: Ranks) -> None:
    """Puts the retrained weights back where training left them, for a resumed run to find."""
    path, kept = folder / files.MODEL, folder / RETRAINED

    def undo() -> None:
        if not (record := journal.get(_KEY)):
            return
        if path.exists() and _digest(path) == record["sha256"]:
            path.unlink()
        if kept.exists() and not path.exists():
            kept.replace(path)

    ranks.from_first(undo)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

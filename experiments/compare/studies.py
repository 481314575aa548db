"""What each study measures for one config and seed. Every figure comes from `s4ext.run`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import s4ext
from s4ext.config.reading import overridden
from s4ext.config.schema import Config

Record = dict[str, Any]
Arms = dict[str, list[Record]]
"""The records of each thing that is compared."""

_S4 = {"explore.method": "s4"}
_FIXED = {"explore.method": "fixed"}
# For a run that is only after its first supernet, or only after its model.
_BRIEF = _FIXED | {"search.generations": 1}
_TRAINING, _SCORING = ("train_supernets", "retrain"), ("explore", "search")
_OPTIONS: dict[str, Record] = {
    "defaults": {},
    "uniform draws": {"train.sampling": "single"},
    "cold supernets": {"explore.warm_start": False},
    "winner from scratch": {"retrain.finetune": False},
    "by loss": {"search.metric": "loss"},
    "steepest move": {"explore.move": "steepest"},
}


@dataclass(frozen=True)
class Start:
    """One config with one seed. Its runs share a folder, and so whatever they have in common."""

    settings: Record
    config: Config
    folder: Path

    def run(self, changes: Record) -> Record:
        return s4ext.run(overridden(self.settings, (), changes), out=self.folder)

    def first_supernet(self, changes: Record) -> s4ext.Supernet:
        self.run(_BRIEF | {"retrain.epochs": 1} | changes)
        return s4ext.Supernet.load(self.folder / "supernets/1")


def methods(start: Start) -> Arms:
    """S4, S3, and in S4's time a fixed space and a model of one size."""
    s4 = _outcome(start, _S4)
    return {
        "s4": [s4],
        "s3-backtrack": [_outcome(start, {"explore.method": "s3-backtrack"})],
        "fixed": [_outcome(start, _FIXED | {"train.epochs": s4["supernet_epochs"]})],
        "hand-sized": [_outcome(start, _alone(start, s4))],
    }


def options(start: Start) -> Arms:
    """S4 with one default changed at a time."""
    return {arm: [_outcome(start, _S4 | changes)] for arm, changes in _OPTIONS.items()}


def _alone(start: Start, rival: Record) -> Record:
    """The settings that train the start space's centre for as long as the rival's whole run."""
    centre = start.first_supernet({}).space.center.to_dict()
    space = {k: [[v] for v in own] if isinstance(own, list) else own for k, own in centre.items()}
    epochs = round(rival["epochs"] * rival["seconds"] / rival["training_seconds"])
    # Its supernet is that model, so the one epoch there is not lost.
    schedule = {"train.epochs": 1, "retrain.epochs": epochs - 1, "retrain.finetune": True}
    return _BRIEF | {"space": space} | schedule


def _outcome(start: Start, changes: Record) -> Record:
    """A stage that the run reused counts with the time that it first took."""
    result = start.run(changes)
    supernets = [each for each in result["training"] if each["weights"].startswith("supernets/")]
    seconds = {name: own["seconds"] for name, own in result["timings"].items()}
    training, scoring = (sum(seconds.get(name, 0) for name in own) for own in (_TRAINING, _SCORING))
    return {
        "seed": start.config.seed,
        **{name: result[name] for name in ("iterations", "backtracks")},
        "winner": result["best"],
        "supernet_epochs": sum(len(each["loss"]) for each in supernets),
        "epochs": sum(len(each["loss"]) for each in result["training"]),
        "training_seconds": training,
        "seconds": training + scoring,
    }

"""The contents of result.json."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import s4ext
from s4ext.data import Data
from s4ext.run.files import RESULT_FORMAT
from s4ext.run.journal import Record
from s4ext.search import Exploration, SearchResult
from s4ext.space import Budget

STAGES = ("load_data", "train_supernets", "explore", "search", "retrain", "test")


def standard_error(accuracy: float, images: int) -> float:
    return math.sqrt(accuracy * (1 - accuracy) / images)


@dataclass(frozen=True)
class Winner:
    """What follows the exploration, if that ends in a space where something fits."""

    search: SearchResult
    supernet: str
    """The file of the weights that were searched."""
    inherited_test_accuracy: float
    test_accuracy: float


@dataclass(frozen=True)
class Outcome:
    """What the stages of a run found."""

    budget: Budget
    data: Data
    exploration: Exploration
    winner: Winner | None
    evaluator: Record
    """A journal record of inherited scores, which names their back end and type."""
    trainings: list[Record]
    seconds: dict[str, float]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        data, winner, total = self.data, self.winner, sum(self.seconds.values())
        seconds = {stage: self.seconds.get(stage, 0.0) for stage in STAGES}
        return {
            "format": RESULT_FORMAT,
            "version": s4ext.__version__,
            "backend": self.evaluator["backend"],
            "dtype": self.evaluator["dtype"],
            "budget": self.budget.to_dict(),
            "best": self._best(winner) if winner else None,
            "warnings": self.warnings,
            "timings": {
                stage: {"seconds": own, "share": own / total} for stage, own in seconds.items()
            },
            "images": {"train": len(data.train), "val": len(data.val), "test": len(data.test)},
            **self.exploration.to_dict(),
            "search": self._search(winner) if winner else None,
            "training": [
                {"weights": record["key"], "loss": [epoch["loss"] for epoch in record["epochs"]]}
                for record in self.trainings
            ],
        }

    def _search(self, winner: Winner) -> dict[str, Any]:
        record = {k: v for k, v in winner.search.to_dict().items() if k != "best"}
        return {"weights": winner.supernet, **record}

    def _best(self, winner: Winner) -> dict[str, Any]:
        best = winner.search.winner
        measured = {
            "inherited_accuracy": (best.score, len(self.data.val)),
            "inherited_test_accuracy": (winner.inherited_test_accuracy, len(self.data.test)),
            "test_accuracy": (winner.test_accuracy, len(self.data.test)),
        }
        return {
            "subnet": best.subnet.to_dict(),
            "params": best.params,
            "macs": best.macs,
            **{name: share for name, (share, _) in measured.items()},
            "standard_error": {
                name: standard_error(share, images) for name, (share, images) in measured.items()
            },
        }

"""The contents of result.json."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import s4ext
from s4ext.data import Data
from s4ext.run.journal import Record
from s4ext.search import Exploration, SearchResult
from s4ext.space import Budget

FORMAT = 1
STAGES = ("load_data", "train_supernets", "explore", "search", "retrain", "test")


@dataclass(frozen=True)
class Outcome:
    """What the stages of a run found."""

    budget: Budget
    data: Data
    exploration: Exploration
    search: SearchResult
    inherited_test_accuracy: float
    test_accuracy: float
    evaluator: Record
    """A journal record of inherited scores, which names their back end and type."""
    trainings: list[Record]
    seconds: dict[str, float]

    def to_dict(self) -> dict[str, Any]:
        data, total = self.data, sum(self.seconds.values())
        return {
            "format": FORMAT,
            "version": s4ext.__version__,
            "backend": self.evaluator["backend"],
            "dtype": self.evaluator["dtype"],
            "budget": self.budget.to_dict(),
            "best": self._best(),
            "timings": {
                stage: {"seconds": self.seconds[stage], "share": self.seconds[stage] / total}
                for stage in STAGES
            },
            "images": {"train": len(data.train), "val": len(data.val), "test": len(data.test)},
            **self.exploration.to_dict(),
            "search": {k: v for k, v in self.search.to_dict().items() if k != "best"},
            "training": [
                {"weights": record["key"], "loss": [epoch["loss"] for epoch in record["epochs"]]}
                for record in self.trainings
            ],
        }

    def _best(self) -> dict[str, Any]:
        winner = self.search.winner
        measured = {
            "inherited_accuracy": (winner.score, len(self.data.val)),
            "inherited_test_accuracy": (self.inherited_test_accuracy, len(self.data.test)),
            "test_accuracy": (self.test_accuracy, len(self.data.test)),
        }
        return {
            "subnet": winner.subnet.to_dict(),
            "params": winner.params,
            "macs": winner.macs,
            **{name: share for name, (share, _) in measured.items()},
            "standard_error": {
                name: math.sqrt(share * (1 - share) / images)
                for name, (share, images) in measured.items()
            },
        }

"""The contents of result.json."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import s4ext
from s4ext.data import Data
from s4ext.evaluation import ClassAccuracy
from s4ext.pipeline.accuracies import figures, standard_error
from s4ext.pipeline.delivery import Validated, failure
from s4ext.pipeline.files import RESULT_FORMAT
from s4ext.pipeline.journal import Record
from s4ext.search import Exploration
from s4ext.space import Budget

STAGES = ("load_data", "train_supernets", "explore", "search", "retrain", "test")


@dataclass(frozen=True)
class Winner:
    """What follows the exploration, if that ends in a space where something fits."""

    search: Record
    """A `SearchResult` as JSON, with the file of the "weights" that were searched."""
    inherited: Validated
    retrained: Validated
    keeps_inherited: bool
    inherited_test_accuracy: float
    test: ClassAccuracy
    """Of the weights that are delivered."""


@dataclass(frozen=True)
class Outcome:
    """What the stages of a run found."""

    budget: Budget
    metric: str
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
            "metric": self.metric,
            "best": self._best(winner) if winner else None,
            "failure": failure(winner.inherited, winner.retrained) if winner else None,
            "warnings": self.warnings,
            "timings": {
                stage: {"seconds": own, "share": own / total} for stage, own in seconds.items()
            },
            "images": {"train": len(data.train), "val": len(data.val), "test": len(data.test)},
            "class_names": list(data.class_names),
            **self.exploration.to_dict(),
            "search": {k: v for k, v in winner.search.items() if k != "best"} if winner else None,
            "training": [
                {"weights": record["key"], "loss": [epoch["loss"] for epoch in record["epochs"]]}
                for record in self.trainings
            ],
        }

    def _best(self, winner: Winner) -> dict[str, Any]:
        validation = {
            name: {"score": own.score, **figures(own.found)}
            for name, own in [("inherited", winner.inherited), ("retrained", winner.retrained)]
        }
        test = figures(winner.test)
        measured = {
            "inherited_accuracy": (validation["inherited"]["accuracy"], len(self.data.val)),
            "inherited_test_accuracy": (winner.inherited_test_accuracy, len(self.data.test)),
            "test_accuracy": (test["accuracy"], len(self.data.test)),
        }
        return {
            **{name: winner.search["best"][name] for name in ("subnet", "params", "macs")},
            "weights": "inherited" if winner.keeps_inherited else "retrained",
            **{name: share for name, (share, _) in measured.items()},
            "standard_error": {
                name: standard_error(share, images) for name, (share, images) in measured.items()
            },
            "test": test,
            "validation": validation,
        }

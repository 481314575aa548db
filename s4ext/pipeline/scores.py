"""Scores that go through the journal.

The drivers repeat themselves for a seed. So a resumed run simply calls them again, and each
evaluator call that was made before is answered from the journal.
"""

from __future__ import annotations

import base64
import hashlib
import json
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from s4ext.devices import dtype_name
from s4ext.evaluation.evaluator import Evaluator
from s4ext.evaluation.scorer import Quantity, Scorer
from s4ext.pipeline.clock import Clock
from s4ext.pipeline.journal import Journal, Record
from s4ext.ranks import Ranks
from s4ext.space import Subnet


class JournalledScorer(Scorer):
    """Scores one saved network on one split. `weights` is the journal's record of its training.

    Ranks divide the images. Each runs all the subnets on its own, so they share as much as ever.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        scorer: Scorer,
        split: str,
        weights: Record,
        journal: Journal,
        clock: Clock,
        ranks: Ranks,
    ) -> None:
        super().__init__(scorer.metric, scorer.num_images, scorer.num_classes)
        self.evaluator, self.weights = evaluator, weights
        self._scorer, self._split = scorer, split
        self._journal, self._clock, self._ranks = journal, clock, ranks
        self.latest: Record | None = None

    @property
    def labels(self) -> NDArray[np.int64]:
        return self._scorer.labels

    def measure(self, quantity: Quantity, subnets: Sequence[Subnet], indices: Any) -> NDArray[Any]:
        return (self.correct if quantity == "correct" else self.losses)(subnets, indices)

    def accuracy(self, subnets: Sequence[Subnet]) -> NDArray[np.float64]:
        return self.correct(subnets, np.arange(self.num_images)).mean(axis=1)

    def loss(self, subnets: Sequence[Subnet]) -> NDArray[np.float64]:
        return np.array(self._record("loss", subnets, np.arange(self.num_images))["loss"])

    def correct(self, subnets: Sequence[Subnet], indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        packed = _decoded(self._record("marks", subnets, indices)["marks"], "u1")
        marks = np.unpackbits(packed, count=len(subnets) * len(indices))
        return marks.reshape(len(subnets), len(indices)).astype(np.bool_)

    def losses(self, subnets: Sequence[Subnet], indices: NDArray[np.int64]) -> NDArray[np.float32]:
        losses = _decoded(self._record("losses", subnets, indices)["losses"], "<f4")
        return losses.reshape(len(subnets), len(indices))

    def _record(self, field: str, subnets: Sequence[Subnet], indices: NDArray[np.int64]) -> Record:
        described = [subnet.to_dict() for subnet in subnets]
        question = [self.weights["sha256"], self._split, described, indices.tolist()]
        if field != "marks":
            question.append(field)
        key = hashlib.sha256(json.dumps(question).encode()).hexdigest()
        if record := self._journal.get(key):
            self._clock.add(record["seconds"])
        else:
            fields = self._measure(field, subnets, indices) | {"subnets": described}
            record = self._journal.append("scores", key, fields)
        self.latest = record
        return record

    def _measure(self, field: str, subnets: Sequence[Subnet], indices: NDArray[np.int64]) -> Record:
        started, ranks = time.perf_counter(), self._ranks
        measure = self._scorer.correct if field == "marks" else self._scorer.losses
        with ranks.together():
            own = measure(subnets, indices[ranks.share(len(indices))])
        values: NDArray[Any] = np.concatenate(ranks.gathered(own), axis=1)
        # Racing picks its images to be hard, so the mean of a slice is no score at all.
        is_full = len(np.unique(indices)) == len(indices) == self.num_images
        means = values.mean(axis=1, dtype=np.float64).tolist() if is_full else None
        record = {
            "stage": self._clock.current,
            "weights": self.weights["key"],
            "split": self._split,
            "backend": self.evaluator.backend_name,
            "choices": self.evaluator.choices,
            "dtype": dtype_name(self.evaluator.dtype),
            "seconds": time.perf_counter() - started,
            "images": len(indices),
        }
        if field == "marks":
            correct, marks = values.sum(axis=1).tolist(), _encoded(np.packbits(values))
            return record | {"correct": correct, "accuracy": means, "marks": marks}
        losses = _encoded(values.astype("<f4")) if field == "losses" else None
        return record | {"loss": means, "losses": losses}


def _encoded(values: NDArray[Any]) -> str:
    return base64.b64encode(values.tobytes()).decode()


def _decoded(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), dtype)

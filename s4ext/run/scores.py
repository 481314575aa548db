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
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from s4ext.devices import dtype_name
from s4ext.evaluation.evaluator import Evaluator
from s4ext.evaluation.scorer import Scorer
from s4ext.ranks import Ranks
from s4ext.run.clock import Clock
from s4ext.run.journal import Journal, Record
from s4ext.space import Subnet


@dataclass
class JournalledScorer:
    """An `ImageScorer` for one saved network on one split.

    Ranks divide the images. Each runs all the subnets on its own, so they share as much as ever.
    """

    evaluator: Evaluator
    scorer: Scorer
    split: str
    weights: Record
    """The journal's record of the network's training."""
    journal: Journal
    clock: Clock
    ranks: Ranks
    latest: Record | None = None

    @property
    def num_images(self) -> int:
        return self.scorer.num_images

    def __call__(self, subnets: Sequence[Subnet]) -> NDArray[np.float64]:
        return self.correct(subnets, np.arange(self.num_images)).mean(axis=1)

    def correct(self, subnets: Sequence[Subnet], indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        described = [subnet.to_dict() for subnet in subnets]
        question = json.dumps([self.weights["sha256"], self.split, described, indices.tolist()])
        key = hashlib.sha256(question.encode()).hexdigest()
        if record := self.journal.get(key):
            self.clock.add(record["seconds"])
        else:
            fields = self._measure(subnets, indices) | {"subnets": described}
            record = self.journal.append("scores", key, fields)
        self.latest = record
        packed = np.frombuffer(base64.b64decode(record["marks"]), np.uint8)
        marks = np.unpackbits(packed, count=len(subnets) * len(indices))
        return marks.reshape(len(subnets), len(indices)).astype(np.bool_)

    def _measure(self, subnets: Sequence[Subnet], indices: NDArray[np.int64]) -> Record:
        started = time.perf_counter()
        with self.ranks.together():
            own = self.scorer.correct(subnets, indices[self.ranks.share(len(indices))])
        marks = np.concatenate(self.ranks.gathered(own), axis=1)
        is_full = len(np.unique(indices)) == len(indices) == self.num_images
        return {
            "stage": self.clock.current,
            "weights": self.weights["key"],
            "split": self.split,
            "backend": self.evaluator.backend_name,
            "choices": self.evaluator.choices,
            "dtype": dtype_name(self.evaluator.dtype),
            "seconds": time.perf_counter() - started,
            "images": len(indices),
            "correct": marks.sum(axis=1).tolist(),
            # Racing picks its images to be hard, so a share of a slice is no accuracy at all.
            "accuracy": marks.mean(axis=1).tolist() if is_full else None,
            "marks": base64.b64encode(np.packbits(marks).tobytes()).decode(),
        }

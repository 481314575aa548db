"""Scores and searches that go through the store, and accuracies as results hold them.

`explore` and `evolve` repeat themselves for a seed. So a job that was cut off simply calls them
again, and each evaluator call that it made before is answered from the store.
"""

from __future__ import annotations

import base64
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s4ext.config.schema import EvaluateConfig, ScoringConfig
from s4ext.data.split import Split
from s4ext.devices import dtype_name
from s4ext.evaluation import ClassAccuracy, Evaluator
from s4ext.evaluation.evaluator import DataScorer
from s4ext.evaluation.scorer import Quantity, Scorer
from s4ext.pipeline.files import Record
from s4ext.pipeline.store import Store
from s4ext.ranks import Ranks
from s4ext.search import evolve
from s4ext.space import Budget, SearchSpace, Subnet
from s4ext.supernet import Supernet


def scoring_inputs(header: Record, weights: str, split: str, backend: str, dtype: str) -> Record:
    """What decides a subnet's scores. `header` names the "data" and the "device"."""
    shared = {name: header[name] for name in ("data", "device")}
    return shared | {"weights": weights, "split": split, "backend": backend, "dtype": dtype}


def search_inputs(
    scoring: Record, space: SearchSpace, budget: Budget, config: ScoringConfig
) -> Record:
    # The rule decides which spaces are legal, and nothing in a search.
    limits = {name: limit for name, limit in budget.identity().items() if name != "rule"}
    settings = {"seed": config.seed, "search": config.search.model_dump()}
    settings |= screen_inputs(config.evaluate)
    return scoring | settings | {"space": space.to_dict(), "limits": limits}


def screen_inputs(settings: EvaluateConfig) -> Record:
    """Nothing for a search in one type, which so finds what earlier releases stored."""
    return {"screen": "int8"} if settings.dtype == "int8" else {}


def agreed_evaluator(
    store: Store,
    supernet: Supernet,
    backend: str,
    dtype: torch.dtype,
    images: Split,
    memory_limit: int | None = None,
) -> Evaluator:
    """Under "auto" a run keeps to what it has chosen, and all ranks follow the first."""
    choices = store.latest("choices")
    if backend == "auto" and store.ranks.count > 1:
        with store.ranks.together():
            evaluator = Evaluator(supernet, dtype, backend, choices=choices)
            evaluator.logits(supernet.covering_subnets, images.take(slice(1)))
        choices = store.ranks.gathered(evaluator.choices)[0]
    return Evaluator(supernet, dtype, backend, memory_limit=memory_limit, choices=choices)


def divided(
    ranks: Ranks, scorer: Scorer, quantity: Quantity, subnets: Sequence[Subnet], indices: Any
) -> NDArray[Any]:
    """Ranks divide the images. Each runs all the subnets, so those share as much as ever."""
    with ranks.together():
        own = scorer.measure(quantity, subnets, indices[ranks.share(len(indices))])
    return np.concatenate(ranks.gathered(own), axis=1)


class StoredScorer(Scorer):
    """Keeps each call of an evaluator's `scorer`.

    `inputs` are those of `scoring_inputs`, and any more that decide the scores, such as the source
    of a reference. `name` is what the journal calls the network.
    """

    def __init__(
        self, store: Store, evaluator: Evaluator, scorer: DataScorer, inputs: Record, name: str
    ) -> None:
        super().__init__(scorer.metric, scorer.num_images, scorer.num_classes)
        self.evaluator, self.inputs, self.name = evaluator, inputs, name
        self._store, self._scorer = store, scorer
        self.scored_by: Record = {}
        """The "backend" and "dtype" of the latest call."""

    @property
    def labels(self) -> NDArray[np.int64]:
        return self._scorer.labels

    def measure(self, quantity: Quantity, subnets: Sequence[Subnet], indices: Any) -> NDArray[Any]:
        described, split = [subnet.to_dict() for subnet in subnets], self.inputs["split"]
        question = [self.inputs["weights"], split, described, indices.tolist()]
        question += [] if quantity == "correct" else [quantity]
        # The journal keeps one record for each key, and a finalist is asked for in both types.
        question += ["int8"] if self.inputs["dtype"] == "int8" else []
        key = hashlib.sha256(json.dumps(question).encode()).hexdigest()
        compute = partial(self._measure, quantity, subnets, indices)
        found = self._store.stage("scores", self.inputs | {"call": key}, lambda _: compute())
        record = dict(found.record)
        packed, shape = base64.b64decode(record.pop("values")), (len(subnets), len(indices))
        call = {"weights": self.name, "split": split, "seconds": found.seconds}
        self._store.log("scores", key, call | record | {"subnets": described})
        self.scored_by = {name: record[name] for name in ("backend", "dtype")}
        if quantity != "correct":
            return np.frombuffer(packed, "<f4").reshape(shape)
        bits = np.unpackbits(np.frombuffer(packed, "u1"), count=math.prod(shape))
        return bits.reshape(shape).astype(np.bool_)

    @contextmanager
    def screen(self, settings: EvaluateConfig) -> Iterator[StoredScorer | None]:
        """Its twin in int8, if the settings ask for that."""
        if settings.dtype != "int8":
            yield None
            return
        supernet, limit = self.evaluator.supernet, self.evaluator.memory_limit
        evaluator = Evaluator(supernet, torch.int8, settings.backend, memory_limit=limit)
        scorer, inputs = self._scorer.run_by(evaluator), self.inputs | {"dtype": "int8"}
        with evaluator.frozen():
            yield StoredScorer(self._store, evaluator, scorer, inputs, self.name)

    def search(self, space: SearchSpace, budget: Budget, config: ScoringConfig) -> Record:
        """The evolution's `SearchResult`, as JSON."""
        advance = partial(self._store.progress.advance, "Search", total=config.search.generations)

        def compute(_: object) -> Record:
            advance(0)
            with self.screen(config.evaluate) as screen:
                return evolve(
                    space,
                    budget,
                    self,
                    seed=config.seed,
                    screen=screen,
                    on_generation=lambda generation: advance(generation.index + 1),
                    **config.search.model_dump(exclude={"metric"}),
                ).to_dict()

        inputs = search_inputs(self.inputs, space, budget, config)
        return self._store.stage("search", inputs, compute, "Search").record

    def _measure(self, quantity: Quantity, subnets: Sequence[Subnet], indices: Any) -> Record:
        values = divided(self._store.ranks, self._scorer, quantity, subnets, indices)
        # Racing picks its images to be hard, so the mean of a slice is no score at all.
        is_full = len(np.unique(indices)) == len(indices) == self.num_images
        means = values.mean(axis=1, dtype=np.float64).tolist() if is_full else None
        if quantity == "correct":
            figures = {"correct": values.sum(axis=1).tolist(), "accuracy": means}
        else:
            figures = {"loss" if quantity == "losses" else "divergence": means}
        packed = np.packbits(values) if quantity == "correct" else values.astype("<f4")
        return {
            "stage": self._store.clock.current,
            "backend": self.evaluator.backend_name,
            "choices": self.evaluator.choices,
            "dtype": dtype_name(self.evaluator.dtype),
            "images": len(indices),
            **figures,
            "values": base64.b64encode(packed.tobytes()).decode(),
        }


def standard_error(accuracy: float, images: int) -> float:
    return math.sqrt(accuracy * (1 - accuracy) / images)


def split_figures(found: ClassAccuracy) -> dict[str, Any]:
    """What depends on the labels alone."""
    return {
        "images_by_class": found.images.tolist(),
        "baseline": found.baseline,
        "balanced_baseline": found.balanced_baseline,
    }


def subnet_figures(found: ClassAccuracy) -> list[dict[str, Any]]:
    images = int(found.images.sum())
    columns = found.accuracy, found.balanced_accuracy, found.balanced_standard_error, found.by_class
    return [
        {
            "accuracy": accuracy,
            "standard_error": standard_error(accuracy, images),
            "balanced_accuracy": balanced,
            "balanced_standard_error": error,
            "accuracy_by_class": [None if math.isnan(own) else own for own in by_class],
        }
        for accuracy, balanced, error, by_class in zip(*(c.tolist() for c in columns), strict=True)
    ]


def figures(found: ClassAccuracy) -> dict[str, Any]:
    """Of one network on one split."""
    (own,) = subnet_figures(found)
    return own | split_figures(found)

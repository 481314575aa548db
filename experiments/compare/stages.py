"""The stages of a run, each kept in the store apart from the run that needed it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import timm.optim  # noqa: F401  # Or its seconds of import count as the first training's.
import torch

from experiments.compare.store import Work
from s4ext import Evaluator, SearchSpace, Subnet, Supernet, explore
from s4ext.data import Data
from s4ext.data.statistics import data_digest
from s4ext.pipeline import files
from s4ext.pipeline.clock import Clock
from s4ext.pipeline.journal import Journal, Record, read_header, write_header
from s4ext.pipeline.networks import Networks
from s4ext.pipeline.preflight import check_batches
from s4ext.pipeline.preparation import Setup, beyond_weights
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.scoring_stages import searched
from s4ext.space import count


@dataclass(frozen=True)
class Source:
    """Names a supernet: its space and, for a warm start, the one before it."""

    space: SearchSpace
    previous: Source | None = None


class Stages:
    """For one config and seed. A supernet's seed is the config's, wherever on a path it comes."""

    def __init__(self, setup: Setup, data: Data, root: Path, progress: Progress) -> None:
        self.setup, self._config, self._data = setup, setup.config, data
        self._root, self._progress = root, progress
        recipes = {"train": self._config.train, "retrain": self._config.retrain}
        check_batches(setup.space, setup.device, len(data.train), recipes, setup.ranks)
        # Processor time does not count the waits of processes that share cores.
        self._now = time.process_time if setup.device.type == "cpu" else time.perf_counter

    def sources(self, path: Sequence[SearchSpace]) -> list[Source]:
        """The supernets of spaces that are visited in this order. Each space has one."""
        known: dict[SearchSpace, Source] = {}
        previous = None
        for space in path:
            source = known.setdefault(space, Source(space, previous))
            previous = source if self._config.explore.warm_start else None
        return [known[space] for space in path]

    def exploration(self) -> Record:
        setup, arguments = self.setup, self._config.explore.arguments()
        if arguments["method"] == "s3":
            # It makes the same moves, and reports where they end as `reached`.
            arguments["method"] = "s3-backtrack"
        path: list[SearchSpace] = []

        def fit(space: SearchSpace) -> Any:
            path.append(space)
            return self._evaluator(self.sources(path)[-1]).scorer(self._data.val)

        def compute() -> Record:
            rule_out, seed = partial(beyond_weights, setup.pretrained), self._config.seed
            found = explore(
                setup.space, setup.budget, fit, seed=seed, rule_out=rule_out, **arguments
            )
            return found.to_dict()

        warm = asdict(self._config.warm_train) if self._config.explore.warm_start else None
        inputs = {"arguments": arguments, "budget": setup.budget.to_dict(), "warm": warm}
        return self._scoring("explorations", Source(setup.space), inputs).outcome(compute)

    def training(self, source: Source) -> Record:
        """What a supernet cost."""

        def compute() -> Record:
            warm_from = self._folder(source.previous) if source.previous else None
            with self._networks(work) as networks:
                _, record = networks.supernet(source.space, warm_from)
            return {"epochs": len(record["epochs"]), "seconds": record["seconds"]}

        work = self._supernet_work(source)
        return work.outcome(compute)

    def inherited(self, source: Source, subnets: Sequence[Subnet]) -> list[float]:
        def compute() -> Record:
            return {"accuracy": self._evaluator(source).accuracy(subnets, self._data.val).tolist()}

        inputs = {"subnets": [subnet.to_dict() for subnet in subnets]}
        return self._scoring("scores", source, inputs).outcome(compute)["accuracy"]

    def winner(self, source: Source) -> Record:
        """The space's best subnet within the budget, retrained."""
        budget, settings = self.setup.budget, self._config.search.model_dump()

        def compute() -> Record:
            evaluator = self._evaluator(source)
            with evaluator.frozen():
                score = evaluator.scorer(self._data.val)
                found = searched(source.space, budget, score, self._config, self._progress)
            return {"subnet": found.best.to_dict(), "inherited_accuracy": found.score}

        # The rule decides which spaces are legal, and nothing in a search.
        inputs = {"settings": settings, "limits": replace(budget, rule="center").to_dict()}
        found = self._scoring("searches", source, inputs).outcome(compute)
        return found | self.retrained(Subnet.from_dict(found["subnet"]), source)

    def retrained(self, subnet: Subnet, source: Source) -> Record:
        recipe, family = self._config.retrain, self.setup.space.family

        def compute() -> Record:
            supernet = self._supernet(source) if recipe.finetune else None
            with self._networks(work) as networks:
                model, record = networks.final_model(subnet, supernet)
            as_exported = Evaluator(model, torch.float32, "torch")
            return {
                **{what: int(count(family, subnet, what)) for what in ("params", "macs")},
                "test_accuracy": float(as_exported.accuracy([subnet], self._data.test)[0]),
                "seconds": record["seconds"],
            }

        start = self._supernet_work(source).key if recipe.finetune else None
        inputs = {"subnet": subnet.to_dict(), "recipe": asdict(recipe), "start": start}
        work = Work(self._root, "models", self._common | inputs)
        return work.outcome(compute)

    @cached_property
    def _common(self) -> Record:
        return {
            "data": data_digest(self._data),
            "weights": self.setup.borrowed_weights(),
            "family": self.setup.space.family.to_dict(),
            "device": self.setup.device.type,
            "seed": self._config.seed,
        }

    def _supernet_work(self, source: Source) -> Work:
        previous = source.previous
        inputs = {
            "space": source.space.to_dict(),
            "recipe": asdict(self._config.warm_train if previous else self._config.train),
            "previous": previous and self._supernet_work(previous).key,
        }
        return Work(self._root, "supernets", self._common | inputs)

    def _scoring(self, kind: str, source: Source, inputs: Record) -> Work:
        supernet, setup = self._supernet_work(source).key, self.setup
        evaluator = {"supernet": supernet, "backend": setup.backend, "dtype": str(setup.dtype)}
        return Work(self._root, kind, evaluator | inputs)

    def _folder(self, source: Source) -> Path:
        self.training(source)
        return (self._supernet_work(source).folder / files.SUPERNET.format(number=1)).parent

    def _supernet(self, source: Source) -> Supernet:
        return Supernet.load(self._folder(source)).to(self.setup.device)

    def _evaluator(self, source: Source) -> Evaluator:
        return Evaluator(self._supernet(source), self.setup.dtype, self.setup.backend)

    @contextmanager
    def _networks(self, work: Work) -> Iterator[Networks]:
        """A run's own trainer, so that a training which is cut off resumes at its last epoch."""
        path, clock = work.folder / files.JOURNAL, Clock(self._now)
        if read_header(path) is None:
            write_header(path, work.inputs)
        with clock.stage(work.kind):
            yield Networks(
                self.setup, self._data, work.folder, Journal(path), clock, self._progress
            )

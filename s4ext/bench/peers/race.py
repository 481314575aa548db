"""Tunes each engine in each type, and then times them all in turns with the evaluator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from statistics import mean

import torch

from s4ext.bench.peers.engine import TYPES, Engine, Settings
from s4ext.bench.peers.results import OURS, Ratio, Result, ratios_of
from s4ext.bench.peers.task import Task
from s4ext.bench.peers.timing import seconds_alone
from s4ext.bench.peers.tuning import Trial, best_settings, reason_of
from s4ext.bench.subnets import spread, unshared_flops
from s4ext.errors import BackendError
from s4ext.evaluation import Evaluator
from s4ext.space import Subnet


@dataclass(frozen=True)
class Row:
    name: str
    results: list[Result]
    ratios: list[Ratio]
    details: dict[str, int]


@dataclass(frozen=True)
class Failure:
    engine: str
    dtype: str | None
    reason: str


@dataclass
class _Lane:
    engine: str
    dtype: str
    settings: Settings
    works: Sequence[Callable[[], object]]
    units: float
    """The subnet-images that all `works` stand for."""
    first_call: tuple[float, float]
    error: float
    rates: list[float] = field(default_factory=list)

    def time(self, device: torch.device) -> None:
        self.rates.append(self.units / seconds_alone(lambda: [w() for w in self.works], device))

    def result(self) -> Result:
        figures = self.rates, self.first_call, self.error
        return Result.of(self.engine, self.dtype, *figures, self.settings)


class Race:
    """An engine's failure is kept in `failures`, and the others go on. One of ours is raised."""

    def __init__(self, task: Task, backend: str, say: Callable[[str], object]) -> None:
        self._task, self._backend, self._say = task, backend, say
        self._tuned: list[tuple[Engine, str, Settings]] = []
        self.versions: dict[str, str] = {}
        self.trials: list[Trial] = []
        self.failures: list[Failure] = []

    @contextmanager
    def _reporting(self, engine: str, dtype: str | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(Failure(engine, dtype, reason_of(error)))

    def enter(self, kind: type[Engine], types: Sequence[str]) -> None:
        """In those of `types` that the engine offers."""
        offered: Sequence[str] = ()
        with self._reporting(kind.name, None):
            engine = kind(self._task.supernet, self._task.calibration)
            self.versions[kind.name], offered = engine.version(), engine.raced_types(types)
        for dtype in offered:
            self._say(f"Tuning {kind.name} in {dtype}")
            with self._reporting(kind.name, dtype):
                settings, trials = best_settings(self._task, engine, dtype)
                self.trials += trials
                if settings is None:
                    raise BackendError(trials[0].failure)
                self._tuned.append((engine, dtype, settings))

    def _theirs(
        self,
        entry: tuple[Engine, str, Settings],
        subnets: Sequence[Subnet],
        few: Sequence[Subnet],
    ) -> _Lane:
        """It runs the `few`, and its rate is scaled by their arithmetic."""
        (engine, dtype, settings), workload = entry, self._task.workload
        images = self._task.sizes.images
        loaded = [self._task.load(engine, subnet, dtype, settings, images) for subnet in few]
        worth = unshared_flops(workload, few) / unshared_flops(workload, subnets) * len(subnets)
        return _Lane(
            engine.name,
            dtype,
            settings,
            [each.work for each in loaded],
            worth * loaded[0].images,
            (mean(each.first_seconds for each in loaded), loaded[0].first_images),
            max(each.error for each in loaded),
        )

    def _ours(
        self,
        dtype: str,
        subnets: Sequence[Subnet],
        few: Sequence[Subnet],
        count: int,
        stack: ExitStack,
    ) -> _Lane:
        task, images = self._task, self._task.images[:count]
        # One subnet has nothing shared and every token computed, so that only the kernels count.
        evaluator = Evaluator(task.supernet, dtype, self._backend, share=len(subnets) > 1)
        data = (images, images.new_zeros(count, dtype=torch.int64))
        # Like the others, it prepares its weights once, as part of its set-up.
        stack.enter_context(evaluator.frozen())
        first = functools.partial(evaluator.correct, subnets, data, [0])
        first_call = seconds_alone(first, task.device) / len(subnets), 1
        # As many images as are timed, since their number decides which kernels a GPU takes.
        logits = evaluator.logits(few, task.checked_images(count))
        try:
            error = max(task.check(*pair, dtype) for pair in zip(logits, few, strict=True))
        except BackendError as reason:
            message = f"{OURS} was not timed in {dtype}, since {reason}"
            raise BackendError(f"{message}. `s4ext doctor` checks each kernel") from None
        work = functools.partial(evaluator.accuracy, subnets, data)
        settings = {"backend": evaluator.backend_name}
        return _Lane(OURS, dtype, settings, [work], len(subnets) * count, first_call, error)

    def row(self, name: str, subnets: Sequence[Subnet], types: Sequence[str], rounds: int) -> Row:
        """`types` are the evaluator's."""
        task, sizes = self._task, self._task.sizes
        few = spread(subnets, sizes.baseline_subnets, task.workload)
        count = sizes.images if len(subnets) == 1 else sizes.images_for_many
        self._say(f"Preparing {name}")
        with ExitStack() as stack:
            lanes = [self._ours(dtype, subnets, few, count, stack) for dtype in types]
            for entry in self._tuned:
                with self._reporting(entry[0].name, entry[1]):
                    lanes.append(self._theirs(entry, subnets, few))
            # Sides that are compared run next to each other.
            lanes.sort(key=lambda lane: TYPES.index(lane.dtype))
            for done in range(rounds):
                self._say(f"Timing {name} (round {done + 1} of {rounds})")
                for lane in lanes:
                    if lane.engine == OURS:
                        lane.time(task.device)
                        continue
                    with self._reporting(lane.engine, lane.dtype):
                        lane.time(task.device)
                lanes = [lane for lane in lanes if len(lane.rates) > done]
        results = [lane.result() for lane in lanes]
        details = {"subnets": len(subnets), "images": count, "peers_subnets": len(few)}
        return Row(name, results, ratios_of(results), details)

"""What each study measures. A trial is one config with one seed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from experiments.compare.stages import Source, Stages
from s4ext import S4Error, SearchSpace, Subnet
from s4ext.config.schema import Config
from s4ext.pipeline.journal import Record
from s4ext.pipeline.preparation import Setup
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.saved import load_for
from s4ext.search.direction import MOVES
from s4ext.search.exploration import METHODS
from s4ext.space.refusals import nearest_legal
from s4ext.training.recipe import Recipe

RANKED_SUBNETS = 20
RETRAINED = "retrained"
_SANDWICH_SUBNETS = 4


@dataclass(frozen=True)
class Trial:
    arm: str
    """What is being compared: a row of a table."""
    setup: Setup
    measure: Callable[[Stages], Record]
    only_reuses: bool = False
    """Another trial does all of its work."""


def with_fixed_epochs(setup: Setup) -> Setup:
    """Arms are given equal work in epochs, so a schedule that follows the data is worked out."""
    config = setup.config
    if config.train.epochs:
        return setup
    data = load_for(setup.space.family, setup.data, config.seed, Progress())
    return _with(setup, "train", epochs=config.train.epochs_on(len(data.train)))


def methods(setups: list[Setup]) -> Iterator[Trial]:
    for method in METHODS:
        for setup in setups:
            changed = _with(setup, "explore", method=method)
            if method == "fixed":
                changed = _with(changed, "train", epochs=_most_epochs(setup.config))
            measure = partial(_run, each_space=method in ("s4", "s3"))
            yield Trial(method, changed, measure, only_reuses=method == "s3-backtrack")


def move(setups: list[Setup]) -> Iterator[Trial]:
    for rule in MOVES:
        for setup in setups:
            yield Trial(rule, _with(setup, "explore", method="s4", move=rule), _run)


def warm_start(setups: list[Setup]) -> Iterator[Trial]:
    for arm, warm in (("cold", False), ("warm", True)):
        for setup in setups:
            yield Trial(arm, _with(setup, "explore", method="s4", warm_start=warm), _run)


def front_loaded(setups: list[Setup]) -> Iterator[Trial]:
    """The epochs that warm starts save all go to the first supernet."""
    colds = [_with(setup, "explore", method="s4", warm_start=False) for setup in setups]
    yield from (Trial("cold", cold, _run) for cold in colds)
    for cold in colds:
        config, later = cold.config, _epochs(cold.config.warm_train)
        first = _most_epochs(config) - config.explore.iterations * later
        if first < 1:
            raise S4Error(f"warm_epochs of {later} leave none for the first supernet: lower them")
        warm = _with(cold, "explore", warm_start=True, warm_epochs=later)
        yield Trial("front-loaded", _with(warm, "train", epochs=first), _run)


def budget_rule(setups: list[Setup]) -> Iterator[Trial]:
    """A start that a rule refuses is shifted as the refusal suggests."""
    for rule in ("center", "largest"):
        for setup in setups:
            budget, start = replace(setup.budget, rule=rule), setup.space
            space = start if start.is_legal(budget) else nearest_legal(start, budget)
            if space is None:
                raise S4Error(f"no shift of {start} is legal under {budget}")
            changed = replace(_with(setup, "explore", method="s4"), space=space, budget=budget)
            yield Trial(rule, changed, _run)


def ranking(setups: list[Setup]) -> Iterator[Trial]:
    """Every supernet ranks the same subnets. Each is retrained once, with the first seed."""
    if setups[0].config.retrain.finetune:
        raise S4Error(
            "subnets that are fine-tuned from one supernet would favour its ranking: "
            "pass --set retrain.finetune=false"
        )
    subnets = list(setups[0].space.sample(RANKED_SUBNETS, seed=0))

    def inherited(stages: Stages) -> Record:
        source = Source(stages.setup.space)
        return stages.training(source) | {"inherited": stages.inherited(source, subnets)}

    yield from _by_sampling(setups, inherited)
    for subnet in subnets:
        yield Trial(RETRAINED, setups[0], partial(_retrained, subnet))


def _by_sampling(setups: list[Setup], measure: Callable[[Stages], Record]) -> Iterator[Trial]:
    epochs = _epochs(setups[0].config.train)
    arms: dict[str, Record] = {
        "single": {"sampling": "single"},
        "single, longer": {"sampling": "single", "epochs": _SANDWICH_SUBNETS * epochs},
        "sandwich": {"sampling": "sandwich"},
    }
    for arm, changes in arms.items():
        for setup in setups:
            yield Trial(arm, _with(setup, "train", **changes), measure)


def _retrained(subnet: Subnet, stages: Stages) -> Record:
    space = stages.setup.space
    in_steps = {
        name: float(np.mean(getattr(subnet, name))) / step
        for name, step in space.steps.items()
        if step
    }
    described = {"subnet": subnet.to_dict(), "in_steps": in_steps}
    return described | stages.retrained(subnet, Source(space))


def _run(stages: Stages, each_space: bool = False) -> Record:
    """A whole run. `each_space` also searches and retrains in the spaces on its way."""
    setup, exploration = stages.setup, stages.exploration()
    path = _path(setup.space, exploration)
    sources = stages.sources(path)
    backtracks = 0 if setup.config.explore.method == "s3" else exploration["backtracks"]

    def winner(source: Source) -> Record | None:
        return stages.winner(source) if source.space.share_within(setup.budget) else None

    searched = sources[-1 - backtracks]
    best = winner(searched)
    trained = {*sources[: len(exploration["iterations"])], *([searched] if best else [])}
    costs = [stages.training(source) for source in trained]
    return {
        "seed": setup.config.seed,
        "most_iterations": setup.config.explore.iterations,
        "budget": setup.budget.to_dict(),
        "spaces": [space.choices for space in path],
        "iterations": exploration["iterations"],
        "backtracks": backtracks,
        "winner": best,
        "winners": list(map(winner, sources)) if each_space else None,
        **{what: sum(sorted(cost[what] for cost in costs)) for what in ("epochs", "seconds")},
    }


def _path(start: SearchSpace, exploration: Record) -> list[SearchSpace]:
    path = [start]
    for iteration in exploration["iterations"]:
        if iteration["direction"]:
            path.append(path[-1].shifted(iteration["direction"]))
    return path


def _most_epochs(config: Config) -> int:
    """Of the supernets of a run that moves in every iteration."""
    later = config.warm_train if config.explore.warm_start else config.train
    return _epochs(config.train) + config.explore.iterations * _epochs(later)


def _epochs(recipe: Recipe) -> int:
    assert recipe.epochs, "with_fixed_epochs comes first"
    return recipe.epochs


def _with(setup: Setup, section: str, **changes: Any) -> Setup:
    old = getattr(setup.config, section)
    new = old.model_copy(update=changes) if section == "explore" else replace(old, **changes)
    return replace(setup, config=setup.config.model_copy(update={section: new}))

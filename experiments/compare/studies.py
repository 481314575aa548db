"""What each study measures for one config and seed. Every figure comes from `s4ext.run`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import s4ext
from s4ext.config.reading import overridden
from s4ext.config.schema import Config
from s4ext.devices import named_device
from s4ext.space.refusals import nearest_legal

Record = dict[str, Any]
Arms = dict[str, list[Record]]
"""The records of each thing that is compared."""

RANKED_SUBNETS = 20
RETRAINED = "retrained"
_SANDWICH_SUBNETS = 4
_S4 = {"explore.method": "s4"}
# For a run that is only after its first supernet, or only after its model.
_BRIEF = {"explore.method": "fixed", "search.generations": 1}


@dataclass(frozen=True)
class Start:
    """One config with one seed. Its runs share a folder, and so whatever they have in common."""

    settings: Record
    config: Config
    folder: Path
    is_first_seed: bool

    def run(self, changes: Record) -> Record:
        return s4ext.run(overridden(self.settings, (), changes), out=self.folder)

    def first_supernet(self, changes: Record) -> tuple[s4ext.Supernet, Record]:
        result = self.run(_BRIEF | {"retrain.epochs": 1} | changes)
        return s4ext.Supernet.load(self.folder / "supernets/1"), _work(result)

    def accuracy(self, network: Any, subnets: list[s4ext.Subnet], split: str) -> list[float]:
        config = self.config
        data = s4ext.load_data(config.data, preprocessing=network.preprocessing, seed=config.seed)
        evaluator = s4ext.Evaluator(network.to(named_device(config.device)), torch.float32)
        return list(evaluator.accuracy(subnets, getattr(data, split)).tolist())

    @cached_property
    def epochs(self) -> int:
        """Of a supernet. A schedule that follows the data is known only from a run."""
        return self.config.train.epochs or self.first_supernet({})[1]["epochs"]

    @property
    def warm_epochs(self) -> int:
        return self.config.explore.warm_epochs or -(-self.epochs // 2)


def methods(start: Start) -> Arms:
    """s4, s3, s3-backtrack, and a fixed space with all the training that they may use."""
    arms = {}
    for method in ("s4", "s3", "s3-backtrack"):
        arms[method] = [run := _outcome(start, {"explore.method": method})]
        if method != "s3-backtrack":
            shorter = (
                start.run({"explore.method": method, "explore.iterations": iterations})["best"]
                for iterations in range(sum(bool(each["direction"]) for each in run["iterations"]))
            )
            run["winners"] = [*shorter, run["winner"]]
    explore = start.config.explore
    later = start.warm_epochs if explore.warm_start else start.epochs
    fixed = {"explore.method": "fixed", "train.epochs": start.epochs + explore.iterations * later}
    return arms | {"fixed": [_outcome(start, fixed)]}


def move(start: Start) -> Arms:
    """S4 with each explore.move."""
    return {
        rule: [_outcome(start, _S4 | {"explore.move": rule})] for rule in ("cosine", "steepest")
    }


def warm_start(start: Start) -> Arms:
    """S4 without and with explore.warm_start."""
    arms = {"cold": False, "warm": True}
    return {arm: [_outcome(start, _S4 | {"explore.warm_start": on})] for arm, on in arms.items()}


def front_loaded(start: Start) -> Arms:
    """S4 with short warm supernets, and the epochs that they save given to the first."""
    later = start.warm_epochs
    first = start.epochs + start.config.explore.iterations * (start.epochs - later)
    if first < 1:
        raise s4ext.S4Error(f"warm_epochs of {later} leave none for the first supernet: lower them")
    warm = {"explore.warm_start": True, "explore.warm_epochs": later, "train.epochs": first}
    arms: dict[str, Record] = {"cold": {"explore.warm_start": False}, "front-loaded": warm}
    return {arm: [_outcome(start, _S4 | changes)] for arm, changes in arms.items()}


def budget_rule(start: Start) -> Arms:
    """S4 with each budget.rule. A start that a rule refuses takes the nearest legal shift."""
    given, arms = start.first_supernet({})[0].space, {}
    for rule in ("center", "largest"):
        budget = start.config.budget.model_copy(update={"rule": rule}).build()
        space = given if given.is_legal(budget) else nearest_legal(given, budget)
        if space is None:
            raise s4ext.S4Error(f"no shift of {given} is legal under {budget}")
        arms[rule] = [_outcome(start, _S4 | {"budget.rule": rule, "space": space.to_dict()})]
    return arms


def ranking(start: Start) -> Arms:
    """How supernets rank 20 subnets. Each subnet is retrained once, with the first seed."""
    if start.config.retrain.finetune:
        raise s4ext.S4Error(
            "subnets that are fine-tuned from one supernet would favour its ranking: "
            "pass --set retrain.finetune=false"
        )
    arms: Arms = {}
    for arm, sampling, epochs in [
        ("single", "single", start.epochs),
        ("single, longer", "single", _SANDWICH_SUBNETS * start.epochs),
        ("sandwich", "sandwich", start.epochs),
    ]:
        supernet, work = start.first_supernet({"train.sampling": sampling, "train.epochs": epochs})
        subnets = list(supernet.space.sample(RANKED_SUBNETS, seed=0))
        arms[arm] = [work | {"inherited": start.accuracy(supernet, subnets, "val")}]
    own = subnets if start.is_first_seed else []
    return arms | {RETRAINED: [_retrained(start, supernet.space, subnet) for subnet in own]}


def _retrained(start: Start, space: s4ext.SearchSpace, subnet: s4ext.Subnet) -> Record:
    """By a run whose space holds this subnet alone."""
    values = subnet.to_dict()
    alone = {
        name: [[v] for v in own] if isinstance(own, list) else own for name, own in values.items()
    }
    best = start.run(_BRIEF | {"space": alone, "budget": {}, "train.epochs": 1})["best"]
    model = s4ext.load_model(start.folder / ("retrained" if best["weights"] == "inherited" else ""))
    return {
        "subnet": values,
        "params": best["params"],
        "test_accuracy": start.accuracy(model, [subnet], "test")[0],
        "in_steps": {
            n: float(np.mean(values[n])) / step for n, step in space.steps.items() if step
        },
    }


def _outcome(start: Start, changes: Record) -> Record:
    result = start.run(changes)
    return {
        "seed": start.config.seed,
        "most_iterations": start.config.explore.iterations,
        **{name: result[name] for name in ("budget", "iterations", "backtracks")},
        "winner": result["best"],
        **_work(result),
    }


def _work(result: Record) -> Record:
    """What a run's supernets cost. One that it reused counts with the time that it first took."""
    supernets = [each for each in result["training"] if each["weights"].startswith("supernets/")]
    return {
        "epochs": sum(len(each["loss"]) for each in supernets),
        "seconds": result["timings"]["train_supernets"]["seconds"],
    }

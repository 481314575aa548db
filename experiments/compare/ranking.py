"""How well a supernet ranks subnets, against what each reaches when it is trained alone."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from itertools import combinations

import numpy as np
import torch
from numpy.typing import ArrayLike

import s4ext
from experiments.compare.statistics import resampled_taus, taus, with_interval
from experiments.compare.studies import Arms, Record, Start
from experiments.compare.tables import Results, Row, markdown
from s4ext.devices import named_device
from s4ext.seeding import derive_seed, seeded

SUBNETS = 20
_NEAR = 0.05
_DRAWS_A_SUBNET = 10
_SAMPLINGS = "anchored", "single"
# Not 0, on whose subnets anchored sampling was chosen.
_SEED_OF_THE_DRAWS = 1


def measure(start: Start) -> Arms:
    """How the first supernet ranks 20 subnets of its space, and 20 near the budget."""
    config, evaluators, arms = start.config, {}, {}
    for sampling in _SAMPLINGS:
        supernet = start.first_supernet({"train.sampling": sampling})
        supernet.to(named_device(config.device))
        evaluators[sampling] = s4ext.Evaluator(supernet, torch.float32)
    data = s4ext.load_data(config.data, preprocessing=supernet.preprocessing, seed=config.seed)
    for name, subnets in ranked_sets(supernet.space, config.budget.params).items():
        record = {
            "subnets": [subnet.to_dict() for subnet in subnets],
            "params": supernet.family.count_params(subnets).tolist(),
            "inherited": {
                sampling: {
                    "accuracy": evaluator.accuracy(subnets, data.val).tolist(),
                    "loss": evaluator.loss(subnets, data.val).tolist(),
                }
                for sampling, evaluator in evaluators.items()
            },
            "alone": [_alone(start, supernet, subnet, data) for subnet in subnets],
        }
        arms[name] = [record]
    return arms


def ranked_sets(space: s4ext.SearchSpace, most: int | None) -> dict[str, list[s4ext.Subnet]]:
    """The same for every seed. The second set is within 5% of a size, and all of it fits."""
    budgets: dict[str, s4ext.Budget | None] = {"across the space": None}
    if most:
        least = round(most * (1 - _NEAR) / (1 + _NEAR))
        budgets["near the budget"] = s4ext.Budget(params=most, min_params=least)
    draw = partial(space.sample, _DRAWS_A_SUBNET * SUBNETS, _SEED_OF_THE_DRAWS)
    return {name: list(dict.fromkeys(draw(budget)))[:SUBNETS] for name, budget in budgets.items()}


def _alone(
    start: Start, supernet: s4ext.Supernet, subnet: s4ext.Subnet, data: s4ext.Data
) -> Record:
    """From fresh weights, by the config's `retrain`. It shares no seed with the supernet."""
    recipe, seed = asdict(start.config.retrain), derive_seed(start.config.seed)
    del recipe["finetune"]
    with seeded(seed):
        model = s4ext.Model(supernet.family, subnet, supernet.preprocessing, supernet.class_names)
    s4ext.train(model.to(named_device(start.config.device)), data.train, seed=seed, **recipe)
    evaluator = s4ext.Evaluator(model.eval(), torch.float32)
    return {s: float(evaluator.accuracy([subnet], getattr(data, s))[0]) for s in ("val", "test")}


def table(results: Results) -> list[str]:
    rows: list[Row] = []
    for start, sets in results.items():
        for name, seeds in sets.items():
            alone = np.array([[own["test"] for own in seed["alone"]] for seed in seeds])
            truth = alone.mean(0)
            where: Row = {"Start": start, "Subnets": name}
            scores = {
                f"inherited {metric}, {sampling}": sign
                * np.array([seed["inherited"][sampling][metric] for seed in seeds])
                for sampling in _SAMPLINGS
                for metric, sign in (("accuracy", 1), ("loss", -1))
            }
            scores["parameter count"] = np.array([seeds[0]["params"]])
            for by, own in scores.items():
                each = taus(own, truth)
                tau = with_interval(each.mean(), resampled_taus(own, truth))
                rows.append(where | {"Ranked by": by, "Tau": tau, "Each": _listed(each)})
            if pairs := [taus([one], other)[0] for one, other in combinations(alone, 2)]:
                between = {"Tau": f"{np.mean(pairs):.2f}", "Each": _listed(pairs)}
                rows.append({**where, "Ranked by": "one seed alone, against another", **between})
    return [markdown("Kendall's tau against the mean test accuracy when trained alone.", rows)]


def _listed(values: ArrayLike) -> str:
    return ", ".join(f"{value:.2f}" for value in np.ravel(values))

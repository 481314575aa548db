"""Scoring on its own, with a saved supernet: given subnets, or a search."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from s4ext.data.splits import SPLITS
from s4ext.devices import dtype_name, named_device
from s4ext.evaluation import Evaluator
from s4ext.evaluation.scorer import Scorer
from s4ext.run.config import ScoringConfig
from s4ext.run.preparation import backend_and_dtype, data_source
from s4ext.run.progress import Progress
from s4ext.run.result import standard_error
from s4ext.run.saved import Saved, load_for
from s4ext.search import Score, SearchResult, evolve
from s4ext.search.scoring import check_option
from s4ext.space import Budget, SearchSpace, Subnet

FORMAT = 1


def evaluate_subnets(
    saved: Saved, config: ScoringConfig, subnets: Sequence[Subnet], split: str, progress: Progress
) -> dict[str, Any]:
    evaluator, scorer = _scorer(saved, config, split, progress)
    progress.advance("Score the subnets")
    family = saved.supernet.family
    sizes = family.count_params(subnets).tolist(), family.count_macs(subnets).tolist()
    rows = [
        {
            "subnet": subnet.to_dict(),
            "params": params,
            "macs": macs,
            "accuracy": accuracy,
            "standard_error": standard_error(accuracy, scorer.num_images),
        }
        for subnet, params, macs, accuracy in zip(
            subnets, *sizes, scorer(subnets).tolist(), strict=True
        )
    ]
    return {**_heading(evaluator, scorer, split), "subnets": rows}


def search_supernet(
    saved: Saved, config: ScoringConfig, split: str, progress: Progress
) -> dict[str, Any]:
    space, budget = saved.supernet.space, config.budget.build()
    # A budget that nothing meets is refused before the images are decoded.
    space.sample(1, budget=budget)
    evaluator, scorer = _scorer(saved, config, split, progress)
    with evaluator.frozen():
        result = searched(space, budget, scorer, config, progress)
    return {**_heading(evaluator, scorer, split), "budget": budget.to_dict(), **result.to_dict()}


def searched(
    space: SearchSpace, budget: Budget, score: Score, config: ScoringConfig, progress: Progress
) -> SearchResult:
    advance = partial(progress.advance, "Search", total=config.search.generations)
    advance(0)
    return evolve(
        space,
        budget,
        score,
        seed=config.seed,
        on_generation=lambda generation: advance(generation.index + 1),
        **config.search.model_dump(),
    )


def _scorer(
    saved: Saved, config: ScoringConfig, split: str, progress: Progress
) -> tuple[Evaluator, Scorer]:
    check_option("--split", split, SPLITS)
    device, supernet = named_device(config.device), saved.supernet
    backend, dtype = backend_and_dtype(config.evaluate, device)
    split_seed = int(saved.settings.get("seed", 0))
    data = load_for(
        supernet.family, data_source(config), split_seed, progress, supernet.class_names
    )
    saved.warn_if_seen(data, split)
    evaluator = Evaluator(supernet.to(device), dtype, backend)
    return evaluator, evaluator.scorer(getattr(data, split))


def _heading(evaluator: Evaluator, scorer: Scorer, split: str) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "backend": evaluator.backend_name,
        "dtype": dtype_name(evaluator.dtype),
        "split": split,
        "images": scorer.num_images,
    }

"""Scoring on its own, with a saved supernet: given subnets, or a search."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from s4ext.config.schema import ScoringConfig
from s4ext.data.splits import SPLITS
from s4ext.devices import dtype_name, named_device
from s4ext.evaluation import ClassAccuracy, Evaluator
from s4ext.evaluation.scorer import Scorer
from s4ext.pipeline.accuracies import split_figures, subnet_figures
from s4ext.pipeline.preparation import backend_and_dtype, data_source
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.saved import Saved
from s4ext.search import Score, SearchResult, evolve
from s4ext.search.scoring import check_option
from s4ext.space import Budget, SearchSpace, Subnet

FORMAT = 1


def evaluate_subnets(
    saved: Saved, config: ScoringConfig, subnets: Sequence[Subnet], split: str, progress: Progress
) -> dict[str, Any]:
    evaluator, scorer, class_names = _scorer(saved, config, split, progress)
    progress.advance("Score the subnets")
    family, found = saved.supernet.family, scorer.by_class(subnets)
    sizes = family.count_params(subnets).tolist(), family.count_macs(subnets).tolist()
    rows = [
        {"subnet": subnet.to_dict(), "params": params, "macs": macs, **figures}
        for subnet, params, macs, figures in zip(
            subnets, *sizes, subnet_figures(found), strict=True
        )
    ]
    return {**_heading(evaluator, split, class_names, found), "subnets": rows}


def search_supernet(
    saved: Saved, config: ScoringConfig, split: str, progress: Progress
) -> dict[str, Any]:
    space, budget = saved.supernet.space, config.budget.build()
    # A budget that nothing meets is refused before the images are decoded.
    space.sample(1, budget=budget)
    evaluator, scorer, class_names = _scorer(saved, config, split, progress)
    with evaluator.frozen():
        result = searched(space, budget, scorer, config, progress)
        found = scorer.by_class([result.best])
    return {
        **_heading(evaluator, split, class_names, found),
        "budget": budget.to_dict(),
        "metric": scorer.metric,
        **result.to_dict(),
        "best": result.winner.to_dict() | subnet_figures(found)[0],
    }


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
        **config.search.model_dump(exclude={"metric"}),
    )


def _scorer(
    saved: Saved, config: ScoringConfig, split: str, progress: Progress
) -> tuple[Evaluator, Scorer, Sequence[str]]:
    check_option("--split", split, SPLITS)
    device, supernet = named_device(config.device), saved.supernet
    backend, dtype = backend_and_dtype(config.evaluate, device)
    data = saved.images_to_score(data_source(config), split, progress)
    evaluator = Evaluator(supernet.to(device), dtype, backend)
    return evaluator, evaluator.scorer(getattr(data, split), config.search.metric), data.class_names


def _heading(
    evaluator: Evaluator, split: str, class_names: Sequence[str], found: ClassAccuracy
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "backend": evaluator.backend_name,
        "dtype": dtype_name(evaluator.dtype),
        "split": split,
        "images": int(found.images.sum()),
        "class_names": list(class_names),
        **split_figures(found),
    }

"""Each study's results as Markdown tables. Accuracies are in percent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from experiments.compare.statistics import (
    paired,
    resampled_taus,
    slopes,
    spread,
    taus,
    with_interval,
)
from experiments.compare.studies import RETRAINED, Arms, Record

Results = dict[str, Arms]
"""By the config's name. Each arm's records are in the order of the seeds."""

Row = dict[str, object]
_ARROWS = {-1: "↓", 0: "·", 1: "↑"}


def markdown(title: str, rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    cells = ((str(cell).replace("|", r"\|") for cell in line) for line in lines)
    return f"{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells)


def methods(results: Results) -> list[str]:
    by_iteration = [
        {"Start": start, "Method": arm, "Iteration": number, **_winners(winners)}
        for start, arm, runs in _arms(results)
        if "winners" in runs[0]
        for number in range(runs[0]["most_iterations"] + 1)
        for winners in [[run["winners"][: number + 1][-1] for run in runs]]
    ]
    title = "The winner of each iteration's space. A run that has stopped keeps its own."
    return [markdown(title, by_iteration), *outcomes(results)]


def outcomes(results: Results) -> list[str]:
    rows: list[Row] = []
    for start, arm, runs in _arms(results):
        first, references = next(iter(results[start].items()))
        gains = [
            100 * (run["winner"]["test_accuracy"] - other["winner"]["test_accuracy"])
            for run, other in zip(runs, references, strict=True)
            if run["winner"] and other["winner"] and arm != first
        ]
        rows.append(
            {
                "Start": start,
                "Method": arm,
                "Backtracks": ", ".join(str(run["backtracks"]) for run in runs),
                **_winners([run["winner"] for run in runs]),
                f"Against {first}": paired(gains),
                "Supernet epochs": spread([run["epochs"] for run in runs], 0),
                "Supernet seconds": spread([run["seconds"] for run in runs], 0),
            }
        )
    return [markdown("The outcome of each run.", rows), _paths(results)]


def warm_start(results: Results) -> list[str]:
    rows: list[Row] = []
    for start, arms in results.items():
        by_seed = list(filter(None, map(_in_same_space, arms["cold"], arms["warm"])))
        pairs = [pair for own in by_seed for pair in own]
        same = sum(cold["direction"] == warm["direction"] for cold, warm in pairs)
        # One seed's iterations share their first supernet, so only the seeds are independent.
        changes = {
            name: paired([_mean_change(own, name) for own in by_seed])
            for name in arms["cold"][0]["iterations"][0]["gradient"]
        }
        rows.append({"Start": start, "Same move": f"{same} of {len(pairs)}", **changes})
    title = "Warm against cold in the same space: the move, and the change in points a step."
    return [*outcomes(results), markdown(title, rows)]


def _in_same_space(cold: Record, warm: Record) -> list[tuple[Record, Record]]:
    """The first supernet is the same one, and once the paths part there is nothing to compare."""
    later = zip(cold["iterations"][1:], warm["iterations"][1:], strict=False)
    return [(one, other) for one, other in later if one["space"] == other["space"]]


def _mean_change(pairs: Sequence[tuple[Record, Record]], name: str) -> float:
    return 100 * fmean(warm["gradient"][name] - cold["gradient"][name] for cold, warm in pairs)


def front_loaded(results: Results) -> list[str]:
    rows: list[Row] = [
        {
            "Start": start,
            "Method": arm,
            **{name: spread([100 * own[name] for own in gradients]) for name in gradients[0]},
        }
        for start, arm, runs in _arms(results)
        if (gradients := [first["gradient"] for run in runs for first in run["iterations"][:1]])
    ]
    return [*outcomes(results), markdown("The start space's gradient, in points a step.", rows)]


def ranking(results: Results) -> list[str]:
    rows: list[Row] = []
    for start, arms in results.items():
        truth = [model["test_accuracy"] for model in arms[RETRAINED]]
        supernets = {arm: runs for arm, runs in arms.items() if arm != RETRAINED}
        scores = {arm: [run["inherited"] for run in runs] for arm, runs in supernets.items()}
        scores["parameter count"] = [[model["params"] for model in arms[RETRAINED]]]
        found = {arm: (taus(own, truth), resampled_taus(own, truth)) for arm, own in scores.items()}
        single, single_draws = found["single"]
        for arm, (each, draws) in found.items():
            runs = supernets.get(arm, [])
            gain = with_interval(each.mean() - single.mean(), draws - single_draws, "+")
            rows.append(
                {
                    "Start": start,
                    "Ranked by": arm,
                    "Epochs": runs[0]["epochs"] if runs else "-",
                    "Seconds": spread([run["seconds"] for run in runs], 0),
                    "Tau": with_interval(each.mean(), draws),
                    "By seed": ", ".join(f"{tau:.2f}" for tau in each) if runs else "-",
                    "Against single": "-" if arm == "single" else gain,
                }
            )
    title = "Kendall's tau between inherited and retrained accuracy."
    return [markdown(title, rows), _slopes(results)]


def _slopes(results: Results) -> str:
    rows: list[Row] = []
    for start, arm, runs in _arms(results):
        models = results[start][RETRAINED]
        if arm == RETRAINED:
            accuracies = np.array([model["test_accuracy"] for model in models])
        else:
            accuracies = np.mean([run["inherited"] for run in runs], axis=0)
        found = slopes([list(model["in_steps"].values()) for model in models], 100 * accuracies)
        rows.append(
            {
                "Start": start,
                "Weights": arm,
                "Mean accuracy": f"{100 * accuracies.mean():.2f}",
                **dict(zip(models[0]["in_steps"], found, strict=True)),
            }
        )
    return markdown("Points gained a step over the same subnets, ± one standard error.", rows)


def _paths(results: Results) -> str:
    rows: list[Row] = [
        {
            "Start": start,
            "Method": arm,
            "Seed": run["seed"],
            "Moves": " ".join(map(_move, run["iterations"])) or "-",
            "Winner": _subnet(run["winner"]["subnet"]) if run["winner"] else "-",
            **_accuracies([run["winner"]] if run["winner"] else []),
        }
        for start, arm, runs in _arms(results)
        for run in runs
    ]
    return markdown(
        "Each seed. A move has one mark for each dimension, in the space's order.", rows
    )


def _move(iteration: Record) -> str:
    direction = iteration["direction"]
    return "".join(map(_ARROWS.__getitem__, direction.values())) if direction else "stop"


def _subnet(subnet: Record) -> str:
    return ", ".join(f"{name} {value}" for name, value in subnet.items())


def _arms(results: Results) -> Iterator[tuple[str, str, list[Record]]]:
    return ((start, arm, runs) for start, arms in results.items() for arm, runs in arms.items())


def _winners(winners: Sequence[Record | None]) -> Row:
    found = [winner for winner in winners if winner]
    return {
        "Seeds that fit": f"{len(found)} of {len(winners)}",
        "Parameters": spread([winner["params"] for winner in found], 0),
        **_accuracies(found),
    }


def _accuracies(winners: Sequence[Record]) -> Row:
    return {"Test accuracy": spread([100 * winner["test_accuracy"] for winner in winners])}

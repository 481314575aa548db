"""Each study's results as Markdown tables. Accuracies are in percent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from experiments.compare.statistics import paired, spread
from experiments.compare.studies import Arms, Record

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
                "Epochs": spread([run["epochs"] for run in runs], 0),
                "Seconds": spread([run["seconds"] for run in runs], 0),
            }
        )
    return [markdown("The outcome of each run.", rows), _paths(results)]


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

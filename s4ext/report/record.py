"""What a run has recorded: the fields of its result.json, or those that its journal has so far."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from s4ext.config.digits import SCALES, Scale
from s4ext.errors import S4Error
from s4ext.pipeline import files
from s4ext.pipeline.files import Record, read_header, read_records
from s4ext.pipeline.wording import budget_text, counted, network_name, number_text
from s4ext.times import time_text


@dataclass(frozen=True)
class Space:
    """One space on the path."""

    choices: Record
    arrived_by: dict[str, int]
    share_within: float | None
    is_estimate: bool
    searched: bool


@dataclass(frozen=True)
class Run:
    """docs/runs.md describes the fields. Each default stands for something not recorded."""

    folder: Path
    images: dict[str, int]
    command: str = "run"
    config: Record = field(default_factory=dict)
    version: str = ""
    device: str = ""
    backend: str = ""
    dtype: str = ""
    class_names: list[str] = field(default_factory=list)
    budget: Record = field(default_factory=dict)
    metric: str = "accuracy"
    method: str = "s4"
    dimensions: dict[str, str] = field(default_factory=dict)
    iterations: list[Record] = field(default_factory=list)
    reached: Record = field(default_factory=dict)
    fits: bool | None = None
    """None until the moves have ended."""
    backtracks: int = 0
    search: Record | None = None
    best: Record | None = None
    training: list[Record] = field(default_factory=list)
    timings: dict[str, Record] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    failure: str | None = None
    model: str = ""
    comparison: list[Record] = field(default_factory=list)
    finish: list[Record] = field(default_factory=list)
    curve: list[Record] = field(default_factory=list)
    latency: Record | None = None
    progress: list[tuple[str, str, str]] = field(default_factory=list)
    """Each stage's name, status and detail. Empty once the run has finished."""

    @classmethod
    def of(cls, folder: Path, recorded: Record) -> Run:
        known = {each.name: recorded.get(each.name) for each in fields(cls)}
        return cls(folder, **{name: value for name, value in known.items() if value is not None})

    def scope(self, dimension: str) -> str:
        """Whether a list of its values is by "block" or by "stage"."""
        return self.dimensions.get(dimension, "block")

    def setting(self, section: str, name: str) -> Any:
        return (self.config.get(section) or {}).get(name)

    @property
    def scale(self) -> Scale:
        return SCALES[self.metric]

    @property
    def limited(self) -> list[str]:
        """The costs that the budget limits."""
        names = (name for name, limit in self.budget.items() if limit and name != "rule")
        return list(dict.fromkeys(name.removeprefix("min_") for name in names))

    @property
    def costs(self) -> list[str]:
        return list(dict.fromkeys(["params", "macs", *self.limited]))

    @property
    def timed(self) -> bool:
        """Whether the cost "latency" is a time in microseconds, and not a family's own."""
        return bool(self.latency) or isinstance(self.setting("budget", "latency"), str)

    @property
    def budget_text(self) -> str:
        given = {"latency": self.setting("budget", "latency")} if self.timed else {}
        return budget_text(given | self.budget, self.timed)

    def is_time(self, cost: str) -> bool:
        return self.timed and cost == "latency"

    def amount(self, cost: str, size: float) -> str:
        return time_text(size) if self.is_time(cost) else number_text(size)

    @property
    def delivered(self) -> Record | None:
        """A shrink's entry in `comparison`."""
        return next((each for each in self.comparison if each["delivered"]), None)

    @property
    def original(self) -> Record | None:
        return next((each for each in self.comparison if each["name"] == "original"), None)

    @property
    def spaces(self) -> list[Space]:
        visits = [(each["space"], each["share_within"]) for each in self.iterations]
        moves: list[Any] = [{}, *(each["direction"] for each in self.iterations)]
        if self.reached and moves[-1] is not None:
            visits.append((self.reached, 0.0 if self.backtracks or self.fits is False else None))
        searched = len(visits) - 1 - self.backtracks if self.fits else None
        estimates = {i for i, each in enumerate(self.iterations) if each.get("share_is_estimate")}
        return [
            Space(own, moves[i], share, i in estimates, i == searched)
            for i, (own, share) in enumerate(visits)
        ]


def read_run(folder: Path) -> Run:
    if folder.is_file():
        raise S4Error(f"{folder} is a file: pass the run's folder")
    if not folder.is_dir():
        raise S4Error(f"{folder} does not exist: pass the folder of an 's4ext run'")
    header = read_header(folder / files.JOURNAL)
    if header is None or header["command"].startswith("train"):
        raise S4Error(
            f"{folder} holds no run's {files.JOURNAL}: pass the folder of an 's4ext run' or "
            "'s4ext shrink' that has loaded its data"
        )
    recorded = files.read_result(folder) or _so_far(header, read_records(folder / files.JOURNAL))
    return Run.of(folder.resolve(), header | recorded)


def _so_far(header: Record, records: dict[str, Record]) -> Record:
    config, kinds = header["config"], defaultdict[str, list[Record]](list)
    for record in records.values():
        kinds[record["kind"]].append(record)
    logged = sorted(kinds["iteration"], key=lambda record: record["number"])
    start = config.get("space") or {}
    reached = {name: own for name, own in start.items() if isinstance(own, list)}
    # A shrink works its limits out from the original, so its header has them.
    budget = header.get("budget", config.get("budget")) or {}
    found: Record = {
        # A run's limit on time is still text.
        "budget": {k: v for k, v in budget.items() if k != "latency" or not isinstance(v, str)},
        "metric": header.get("metric", (config.get("search") or {}).get("metric")),
        "method": (config.get("explore") or {}).get("method"),
        "iterations": [record["iteration"] for record in logged],
        "reached": logged[-1].get("reached") if logged else reached,
        "warnings": [record["message"] for record in kinds["warning"]],
    }
    seconds = defaultdict[str, float](float)
    found["training"] = []
    for weights, epochs in _epochs(kinds).items():
        curves = {name: [epoch.get(name) for epoch in epochs] for name in ("loss", "validation")}
        found["training"].append({"weights": weights, "epochs": epochs[-1].get("total"), **curves})
        stage = "retrain" if weights == files.MODEL else "train_supernets"
        seconds[stage] += sum(epoch["seconds"] for epoch in epochs)
    for record in kinds["scores"]:
        seconds[record["stage"]] += record["seconds"]
    reported = [record for record in kinds["scores"] if record["dtype"] != "int8"]
    found |= {name: reported[0][name] for name in ("backend", "dtype")} if reported else {}
    found["timings"] = {stage: {"seconds": spent} for stage, spent in seconds.items()}
    for record in kinds["exploration"]:
        found |= record["exploration"]
    for record in kinds["search"]:
        found["search"] = {"weights": record.get("weights")} | record["search"]
        found["best"] = _scored_winner(found["search"], reported)
    for record in kinds["best"]:
        found["best"] = record["best"]
    return found | {
        "progress": _progress(header, found, "search" in seconds, files.MODEL in records)
    }


def _scored_winner(search: Record, scores: list[Record]) -> Record:
    """Journals before format 3 have no record of the best, only of the calls that scored it."""
    best = search["best"] | {"standard_error": {}}
    for record in scores:
        is_winners = record.get("accuracy") and best["subnet"] in record["subnets"]
        if is_winners and record["weights"] == search["weights"]:
            name = "inherited_test_accuracy" if record["split"] == "test" else "inherited_accuracy"
            best[name] = share = record["accuracy"][record["subnets"].index(best["subnet"])]
            best["standard_error"][name] = math.sqrt(share * (1 - share) / record["images"])
    return best


def _epochs(kinds: dict[str, list[Record]]) -> dict[str, list[Record]]:
    """Each network's epochs. A finished training's own record has the last word."""
    numbered = defaultdict[str, dict[int, Record]](dict)
    for record in kinds["epoch"]:
        numbered[record["weights"]][record["number"]] = record
    epochs = {weights: [own[n] for n in sorted(own)] for weights, own in numbered.items()}
    return epochs | {record["key"]: record["epochs"] for record in kinds["training"]}


def _progress(
    header: Record, found: Record, is_searching: bool, is_trained: bool
) -> list[tuple[str, str, str]]:
    ended = {
        "Explore": "fits" in found or is_searching or "search" in found,
        "Search": "search" in found,
        "Finish" if header["command"] == "shrink" else "Retrain": is_trained,
        "Test": "test" in found.get("best", {}),
    }
    # Whatever is in training belongs to the stage that is under way.
    training = [
        f"{network_name(each)} has {len(each['loss']):,} of {counted(each['epochs'], 'epoch')}"
        for each in found["training"]
        if len(each["loss"]) < (each["epochs"] or 0)
    ]
    done = max((number for number, is_over in enumerate(ended.values(), 1) if is_over), default=0)
    details = {"Explore": [counted(len(found["iterations"]), "iteration")]}
    return [
        (
            name,
            "finished" if number < done else "unfinished" if number == done else "not begun",
            "; ".join(details.get(name, []) + (training if number == done else [])),
        )
        for number, name in enumerate(ended)
    ]

"""What a run's folder holds, in one form whether or not the run has finished."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from s4ext.config.digits import SCALES, Scale
from s4ext.errors import S4Error
from s4ext.pipeline import files
from s4ext.pipeline.accuracies import standard_error
from s4ext.pipeline.journal import Record, read_header, read_records
from s4ext.pipeline.result import STAGES

Choices = dict[str, list[float]]


@dataclass(frozen=True)
class Accuracy:
    """A score on a whole split."""

    share: float
    error: float
    images: int


@dataclass(frozen=True)
class Best:
    subnet: dict[str, Any]
    params: int
    macs: int
    accuracies: dict[str, Accuracy]
    """Those measured so far, by their names in result.json."""
    final: Record | None
    """Has the "weights", "validation" and "test" of result.json, if the run recorded them."""


@dataclass(frozen=True)
class Training:
    weights: str
    losses: list[float]
    epochs: int
    """How many it has when it is done."""

    @property
    def done(self) -> bool:
        return len(self.losses) >= self.epochs


@dataclass(frozen=True)
class RunState:
    folder: Path
    header: Record
    """The journal's first line."""
    finished: bool
    failure: str | None
    warnings: list[str]
    iterations: list[Record]
    reached: Choices
    """Where the moves have led so far."""
    searched: Choices | None
    """None until the search begins."""
    search: Record | None
    """None until the search ends."""
    best: Best | None
    has_model: bool
    trainings: list[Training]
    seconds: dict[str, float]
    scored_by: Record | None
    """Has the "backend" and "dtype" of the inherited scores."""

    @property
    def config(self) -> Record:
        return self.header["config"]

    @property
    def metric(self) -> str:
        return _metric(self.header)

    @property
    def scale(self) -> Scale:
        return SCALES[self.metric]

    @property
    def budget(self) -> dict[str, int]:
        """The limits that are set."""
        limits = self.config["budget"]
        return {name: limits[name] for name in ("min_params", "params", "macs") if limits.get(name)}

    @property
    def explored(self) -> bool:
        settings = self.config["explore"]
        stopped = any(iteration["direction"] is None for iteration in self.iterations)
        exhausted = len(self.iterations) >= settings["iterations"]
        return self.finished or stopped or exhausted or settings["method"] == "fixed"


def read_state(folder: Path) -> RunState:
    if folder.is_file():
        raise S4Error(f"{folder} is a file: pass the run's folder")
    if not folder.is_dir():
        raise S4Error(f"{folder} does not exist: pass the folder of an 's4ext run'")
    header = read_header(folder / files.JOURNAL)
    if header is None:
        raise S4Error(
            f"{folder} holds no run's {files.JOURNAL}: pass the folder of an 's4ext run' that has "
            "loaded its data"
        )
    if result := files.read_result(folder):
        return _finished(folder.resolve(), header, result)
    return _unfinished(folder.resolve(), header, read_records(folder / files.JOURNAL))


def _finished(folder: Path, header: Record, result: Record) -> RunState:
    best = None
    if found := result["best"]:
        images = header["images"]
        accuracies = {
            name: Accuracy(found[name], error, images["test" if "test" in name else "val"])
            for name, error in found["standard_error"].items()
        }
        best = _best(found, accuracies)
    return RunState(
        folder=folder,
        header=header,
        finished=True,
        failure=result.get("failure"),
        warnings=result["warnings"],
        iterations=result["iterations"],
        reached=result["reached"],
        searched=result["space"] if result["fits"] else None,
        search=result["search"],
        best=best,
        has_model=(folder / files.MODEL).exists(),
        trainings=[
            Training(each["weights"], each["loss"], len(each["loss"]))
            for each in result["training"]
        ],
        seconds={stage: own["seconds"] for stage, own in result["timings"].items() if own["share"]},
        scored_by=result,
    )


def _unfinished(folder: Path, header: Record, records: dict[str, Record]) -> RunState:
    by_kind: dict[str, list[Record]] = defaultdict(list)
    for record in records.values():
        by_kind[record["kind"]].append(record)
    numbered = {record["number"]: record["iteration"] for record in by_kind["iteration"]}
    iterations = [numbered[number] for number in sorted(numbered)]
    scores, start = by_kind["scores"], header["config"]["space"]
    searches = [record["search"] | {"weights": record["weights"]} for record in by_kind["search"]]
    search = searches[-1] if searches else None
    # A search leaves no scores of its own if the exploration has asked for the same ones.
    searching = [record for record in scores if record["stage"] == "search"] + searches
    epochs = _epochs(by_kind["epoch"], by_kind["training"])
    return RunState(
        folder=folder,
        header=header,
        finished=False,
        failure=None,
        warnings=[record["message"] for record in by_kind["warning"]],
        iterations=iterations,
        reached=_reached(start, iterations),
        searched=_choices(records[searching[-1]["weights"]]["architecture"]) if searching else None,
        search=search,
        best=_best_so_far(search, header, scores) if search else None,
        has_model=files.MODEL in records and (folder / files.MODEL).exists(),
        trainings=[
            Training(weights, [epoch["loss"] for epoch in own], own[-1].get("total", len(own)))
            for weights, own in epochs.items()
        ],
        seconds=_recorded_seconds(epochs, scores),
        scored_by=scores[0] if scores else None,
    )


def _metric(header: Record) -> str:
    return header["config"]["search"].get("metric", "accuracy")


def _best(candidate: Record, accuracies: dict[str, Accuracy]) -> Best:
    final = candidate if "test" in candidate else None
    return Best(candidate["subnet"], candidate["params"], candidate["macs"], accuracies, final)


def _best_so_far(search: Record, header: Record, scores: list[Record]) -> Best:
    winner, measured = search["best"], {}
    if _metric(header) == "accuracy":
        measured["inherited_accuracy"] = winner["score"], header["images"]["val"]
    names = {
        (search["weights"], "val"): "inherited_accuracy",
        (search["weights"], "test"): "inherited_test_accuracy",
        (files.MODEL, "test"): "test_accuracy",
    }
    for record in scores:
        name = names.get((record["weights"], record["split"]))
        if name and record.get("accuracy") and winner["subnet"] in record["subnets"]:
            share = record["accuracy"][record["subnets"].index(winner["subnet"])]
            measured[name] = share, record["images"]
    accuracies = {
        name: Accuracy(share, standard_error(share, images), images)
        for name, (share, images) in measured.items()
    }
    return _best(winner, accuracies)


def _choices(space: Record) -> Choices:
    return {name: space[name] for name in space["steps"]}


def _reached(start: Record, iterations: list[Record]) -> Choices:
    if not iterations:
        return _choices(start)
    last, steps = iterations[-1], start["steps"]
    moves = last["direction"] or dict.fromkeys(steps, 0)
    return {
        # Steps such as 0.1 must not drift.
        name: [round(value + moves[name] * steps[name], 9) for value in values]
        for name, values in last["space"].items()
    }


def _epochs(single: list[Record], trainings: list[Record]) -> dict[str, list[Record]]:
    """Each network's epochs. A finished training's own record has the last word."""
    numbered: dict[str, dict[int, Record]] = {record["key"]: {} for record in trainings}
    for record in single:
        numbered.setdefault(record["weights"], {})[record["number"]] = record
    epochs = {weights: [own[n] for n in sorted(own)] for weights, own in numbered.items()}
    return epochs | {record["key"]: record["epochs"] for record in trainings}


def _recorded_seconds(epochs: dict[str, list[Record]], scores: list[Record]) -> dict[str, float]:
    seconds = dict.fromkeys(STAGES, 0.0)
    for weights, own in epochs.items():
        stage = "retrain" if weights == files.MODEL else "train_supernets"
        seconds[stage] += sum(epoch["seconds"] for epoch in own)
    for record in scores:
        seconds[record["stage"]] += record["seconds"]
    return {stage: spent for stage, spent in seconds.items() if spent}

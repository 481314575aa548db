"""What is measured. A seed's jobs share one folder, and so every stage that they have in common."""

from __future__ import annotations

import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch

import s4ext
from s4ext.ops.pytorch import leading
from s4ext.shrinking import heads

Row = dict[str, Any]

_SEARCHES: dict[str, Row] = {
    "S4": {},
    "S3": {"explore.method": "s3"},
    "fixed space": {"explore.method": "fixed"},
    "guess": {"explore.method": "fixed", "search.work": 0},
}
_UNFINISHED = {"epochs": 0, "finish.sequence": False, "curve": []}


@dataclass(frozen=True)
class Case:
    model: str
    image_size: int
    splits: dict[str, tuple[str, range]]
    """Each one's file, and its rows there. Validation images come out of "train"."""
    seeds: int
    table: tuple[tuple[int, str], ...]

    def write_images(self, data: Path, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for split, (file, rows) in self.splits.items():
            pq.write_table(pq.read_table(data / file).take(list(rows)), folder / f"{split}.parquet")
        return folder


CASES = {
    "dino": Case(
        "facebook/dinov2-small",
        84,
        {split: (f"cifar100/{split}.parquet", range(2000)) for split in ("train", "test")},
        3,
        ((50, "--epochs 0"), (50, "default")),
    ),
    "vit": Case(
        "google/vit-base-patch16-224",
        224,
        {
            split: ("imagenet-sample/test.parquet", range(first, 1000, 2))
            for first, split in enumerate(("train", "test"))
        },
        1,
        ((70, "--epochs 0"), (50, "--epochs 0")),
    ),
}


@dataclass(frozen=True)
class Job:
    case: Case
    images: Path
    folder: Path
    seed: int
    percent: int
    settings: Row

    def shrink(self, changes: Row) -> Row:
        return s4ext.shrink(
            self.case.model,
            self.images,
            params=f"{self.percent}%",
            image_size=self.case.image_size,
            out=self.folder,
            seed=self.seed,
            settings=self.settings | changes,
        )

    def supernet_and_data(self) -> tuple[s4ext.Supernet, s4ext.Data]:
        """Of the latest shrink, with the images divided as it divided them."""
        own = s4ext.Supernet.load(self.folder / "supernets/1")
        return own, s4ext.load_data(self.images, preprocessing=own.preprocessing, seen=own.seen)

    def row(self, name: str, result: Row, model: Row) -> Row:
        """`model` is like an entry of the result's comparison."""
        whole, test = _compared(result)["original"], model["test"]
        row = {"name": name, "seed": self.seed, "budget": self.percent, **test}
        return row | {
            "params": model["params"] / whole["params"],
            "share": test["accuracy"] / whole["test"]["accuracy"],
        }


def _compared(result: Row) -> dict[str, Row]:
    entries = result["comparison"]
    return {each["name"]: each for each in entries} | {
        "delivered": next(each for each in entries if each["delivered"])
    }


def headline(job: Job, arm: str) -> list[Row]:
    """A stage that is reused counts for the time that it first took, but adds no memory."""
    began = time.perf_counter()
    result = job.shrink({"epochs": 0} if arm == "--epochs 0" else {})
    wall, models = time.perf_counter() - began, _compared(result)
    seconds = {stage: own["seconds"] for stage, own in result["timings"].items()}
    own = job.row(f"s4ext, {arm}", result, models["delivered"]) | {
        "minutes": max(wall, sum(seconds.values())) / 60,
        "gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "wall_seconds": wall,
        "stage_seconds": seconds,
        "delivered": models["delivered"]["name"],
        "finish": result["finish"],
    }
    others = filter(models.__contains__, ("original", "first blocks") if arm != "default" else ())
    return [*(job.row(name, result, models[name]) for name in others), own]


def ablation(job: Job, arm: str) -> list[Row]:
    """Closed-form models, with no finish. The three searches are allowed the same work."""
    result = job.shrink(_UNFINISHED | _SEARCHES[arm])
    models = _compared(result)
    rows = [job.row(arm, result, models["searched"]) | {"work": result["search"]["subnet_images"]}]
    if arm == "S4":
        rows.append(job.row("even cut", result, models["even cut"]))
        for name, key in (("S4's subnet", "searched"), ("even cut", "even cut")):
            sliced = models[key] | {"test": _sliced(job, result, models[key]["subnet"])}
            rows.append(job.row(f"{name}, no refit", result, sliced))
    return rows


def _sliced(job: Job, result: Row, values: Row) -> Row:
    """The same units as plain slices, with a head of their own if that is better on validation."""
    supernet, data = job.supernet_and_data()
    tensors, subnet = supernet.state_dict(), s4ext.Subnet.from_dict(values)
    for step in supernet.steps(subnet):
        tensors |= step.extracted(tensors.__getitem__)
    models, dtype = [supernet.extract(subnet) for _ in range(2)], getattr(torch, result["dtype"])
    for model in models:
        model.load_state_dict(
            {name: leading(tensors[name], *own.shape) for name, own in model.state_dict().items()}
        )
    features = heads.features_of(models[1], data.train, dtype)
    heads.fit_to_labels(models[1].get_submodule("head"), features, data.train.labels)
    evaluators = [s4ext.Evaluator(model, dtype) for model in models]
    best = min(evaluators, key=lambda each: each.loss(subnet, data.val)[0])
    return {"accuracy": float(best.accuracy(subnet, data.test)[0])}


def against_pruning(job: Job, arm: str) -> list[Row]:
    """Torch-Pruning fine-tunes for as long as s4ext took to refit in sequence and to distil."""
    from experiments.shrink.pruning import Contest

    result = job.shrink({})
    seconds = sum(result["timings"][k]["seconds"] for k in ("refit_in_sequence", "distillation"))
    pretrained, data = s4ext.Pretrained(job.case.model), job.supernet_and_data()[1]
    original = pretrained.model(job.case.image_size, data.class_names)
    is_new = None in pretrained.known_classes(data.class_names)
    del pretrained
    contest = Contest(original, data, is_new, result["dtype"] == "bfloat16", job.seed)
    theirs = contest.best(result["budget"]["params"], seconds)
    return [
        job.row("s4ext", result, _compared(result)["delivered"]) | {"tuning": seconds},
        job.row(arm, result, theirs) | {"tuning": seconds, "trials": theirs["trials"]},
    ]


Arms = Callable[[Case], list[tuple[int, str]]]
PARTS: dict[str, tuple[Callable[[Job, str], list[Row]], Arms]] = {
    "table": (headline, lambda case: list(case.table)),
    "ablations": (ablation, lambda _: [(50, arm) for arm in _SEARCHES]),
    "pruning": (against_pruning, lambda _: [(each, "Torch-Pruning") for each in (50, 25, 75)]),
}

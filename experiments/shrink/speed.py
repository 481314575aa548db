"""Budgets of multiply-adds and of time, with no training. They share the other parts' folder."""

from __future__ import annotations

import torch

import s4ext
from experiments.shrink.parts import Arms, Job, Row
from s4ext.latency import Target, measure
from s4ext.shrinking.tokens import MERGES, SIZE, token_choices

_MACS = "multiply-adds"
_SINGLE_MEANS = ("smaller image", "merging", "fewer weights")
# The delivered model and the original are the curve's other points.
_CURVE = [0.25, 0.75]


def for_speed(job: Job, arm: str) -> list[Row]:
    """An arm is the multiply-adds, or a runtime. The latter finds the former in the store."""
    own = s4ext.Pretrained(job.case.model).family(num_classes=1).image_size
    size, limit = None if job.case.image_size == own else job.case.image_size, f"{job.percent}%"

    def shrink(changes: Row) -> Row:
        options: Row = {"image_size": size, "out": job.folder, "seed": job.seed, "epochs": 0}
        settings = {"curve": _CURVE} | job.settings | changes
        return s4ext.shrink(job.case.model, job.images, **options, settings=settings)

    by_macs = shrink({"budget.macs": limit, "curve": [], "baselines": _SINGLE_MEANS})
    if arm != _MACS:
        by_time = shrink({"budget.latency": limit, "target.runtime": arm, "baselines": []})
        return _timed(job, arm, by_time, _delivered(by_macs))
    named = {each["name"]: each for each in by_macs["comparison"]}
    models = {"original": named["original"]}
    models |= {f"{name} alone": named[name] for name in _SINGLE_MEANS if name in named}
    models["joint search"] = named["searched"]
    if not named["searched"]["delivered"]:
        models["delivered"] = _delivered(by_macs)
    return [_row(job, f"{_MACS}: {name}", by_macs, each) for name, each in models.items()]


def _timed(job: Job, runtime: str, result: Row, by_macs: Row) -> list[Row]:
    """All are timed again, in turns. The time that chose the winner would flatter it."""
    supernet, data = job.supernet_and_data()
    searched = (name in result["dimensions"] for name in (SIZE, MERGES))
    supernet = supernet.extended(**token_choices(supernet.space, *searched))
    evaluator = s4ext.Evaluator(supernet, getattr(torch, result["dtype"]))
    whole = result["comparison"][0] | {"subnet": supernet.space.largest.to_dict()}
    models = {"original": whole, "joint search": _delivered(result), f"winner for {_MACS}": by_macs}
    for point in result["curve"]:
        (accuracy,) = evaluator.accuracy([s4ext.Subnet.from_dict(point["subnet"])], data.test)
        name = f"guess at {point['latency'] / whole['latency']:.0%}"
        models[name] = point | {"test": {"accuracy": float(accuracy)}}
    family, subnets = supernet.family, [s4ext.Subnet(**each["subnet"]) for each in models.values()]
    del supernet, evaluator
    target = {k: v for k, v in result["latency"]["target"].items() if k != "machine"}
    times = measure(family, subnets, Target(**target))
    rows = [
        _row(job, f"{runtime}: {name}", result, each) | {"time": time / times[0], "ms": time / 1e3}
        for (name, each), time in zip(models.items(), times, strict=True)
    ]
    rows[1]["latency"] = result["latency"]
    return rows


def _delivered(result: Row) -> Row:
    return next(each for each in result["comparison"] if each["delivered"])


def _row(job: Job, name: str, result: Row, model: Row) -> Row:
    share = model["macs"] / result["comparison"][0]["macs"]
    return job.row(name, result, model) | {"macs": share, "subnet": model["subnet"]}


def _only(arm: str) -> Arms:
    return lambda _: [(50, arm)]


PARTS = {
    name: (for_speed, _only(arm))
    for name, arm in {"macs": _MACS, "pytorch": "pytorch", "onnxruntime": "onnxruntime"}.items()
}

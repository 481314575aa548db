"""Contests at scoring subnets. The evaluator's time includes planning and packing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal, cast

import torch
from torch import Tensor

from s4ext.bench.baseline import Baseline, ExtractedModels, Forward, PlainLoop, graphed
from s4ext.bench.contest import Contest, Setting, Side, require_agreement
from s4ext.bench.workloads import Workload
from s4ext.devices import dtype_name
from s4ext.evaluation import Evaluator
from s4ext.evaluation.plan import StepTable
from s4ext.evaluation.timing import seconds
from s4ext.space import Subnet
from s4ext.supernet import Supernet

Form = Literal["eager", "compiled", "graphed"]
_UNIT = "subnet-images"
_CHECKED_IMAGES = [0, -1]
_RELATIVE_SUBNETS = 12


def unshared_flops(workload: Workload, subnets: Sequence[Subnet]) -> float:
    """For one image, with nothing shared."""
    return 2 * float((workload.family.count_macs(subnets) + workload.front_end_macs).sum())


def spread(subnets: Sequence[Subnet], count: int, workload: Workload) -> list[Subnet]:
    """A few of the subnets, at evenly spaced ranks of arithmetic."""
    ranked = workload.family.count_macs(subnets).argsort(kind="stable")
    count = min(count, len(subnets))
    return [subnets[int(ranked[(2 * i + 1) * len(ranked) // (2 * count)])] for i in range(count)]


def _classify(forward: Forward, images: Tensor, batch: int) -> None:
    for chunk in images.split(batch):
        forward(chunk).argmax(1)


@functools.cache
def _best_batch(workload: Workload, setting: Setting, loop: Baseline) -> int:
    sizes, device = workload.sizes(setting.device), setting.device
    forward = loop(workload.supernet(device), setting.dtype).forward_of(workload.space.center)
    images = workload.images(sizes.images, device, setting.dtype)
    works = {batch: functools.partial(_classify, forward, images, batch) for batch in sizes.batches}
    with torch.inference_mode():
        return min((seconds(works[batch], device), batch) for batch in 3 * sizes.batches)[1]


def _evaluator_side(
    workload: Workload, evaluator: Evaluator, subnets: Sequence[Subnet], images: Tensor, share: bool
) -> Side:
    data = (images, images.new_zeros(len(images), dtype=torch.int64))
    # The first call for these subnets traces their steps, and lets `auto` choose.
    evaluator.correct(subnets, data, [0])
    macs = sum(plan.macs for plan in StepTable(evaluator.supernet, subnets).plans(share))
    work = functools.partial(evaluator.accuracy, subnets, data)
    flops = 2 * (macs + workload.front_end_macs) * len(images)
    return Side(work, len(subnets) * len(images), flops, evaluator.dtype == torch.int8)


@torch.inference_mode()
def _check(
    name: str,
    evaluator: Evaluator,
    subnets: Sequence[Subnet],
    images: Tensor,
    loop: Baseline,
) -> None:
    """The evaluator gets all the images, since their number decides which kernels a GPU takes."""

    def logits(dtype: torch.dtype) -> Tensor:
        forward_of = loop(cast(Supernet, evaluator.supernet), dtype).forward_of
        few = images[_CHECKED_IMAGES].to(dtype)
        return torch.stack([forward_of(subnet)(few) for subnet in subnets])

    ours = evaluator.logits(subnets, images)[:, _CHECKED_IMAGES]
    require_agreement(name, ours, logits(images.dtype), logits(torch.float64), evaluator.dtype)


def against_plain_loop(
    name: str,
    workload: Workload,
    subnets: Sequence[Subnet],
    setting: Setting,
    *,
    loop: Baseline = PlainLoop,
    share: bool = True,
    form: Form = "eager",
) -> Contest:
    """The baseline runs a few of the subnets, and its rate is scaled by their arithmetic.

    "compiled" runs one, through `torch.compile`, and "graphed" replays a CUDA graph of each.
    Compiling and capturing are not counted.
    """
    device, dtype, sizes = setting.device, setting.dtype, workload.sizes(setting.device)
    supernet, images = workload.supernet(device), workload.images(sizes.images, device, dtype)
    evaluator = Evaluator(supernet, setting.our_dtype, setting.backend, share=share)
    few = spread(subnets, 1 if form == "compiled" else sizes.baseline_subnets, workload)
    _check(name, evaluator, few, images, loop)

    batch = _best_batch(workload, setting, loop)  # type: ignore[arg-type]
    our_images = images if len(subnets) == 1 else images[: sizes.images_for_many]
    ours = _evaluator_side(workload, evaluator, subnets, our_images, share)
    details: dict[str, object] = {
        "backend": evaluator.backend_name,
        "subnets": len(subnets),
        "images": len(our_images),
        "baseline_subnets": len(few),
        "baseline_images": len(images),
        "baseline_batch": batch,
    }
    forward_of: Callable[[Subnet], Forward] = loop(supernet, dtype).forward_of
    if form == "compiled":
        forward_of = functools.cache(lambda s, eager=forward_of: torch.compile(eager(s)))
    if form == "graphed":
        example = images[:batch]
        forward_of = functools.cache(lambda s, eager=forward_of: graphed(eager(s), example))

    @torch.inference_mode()
    def plain_loop() -> None:
        for subnet in few:
            _classify(forward_of(subnet), images, batch)

    first_run = seconds(plain_loop, device)
    if form == "compiled":
        details["compile_seconds"] = first_run - seconds(plain_loop, device)
    flops = unshared_flops(workload, few) * len(images)
    baseline = Side(plain_loop, flops / (unshared_flops(workload, subnets) / len(subnets)), flops)
    against = {"eager": loop.name, "compiled": "torch.compile", "graphed": "CUDA graphs"}[form]
    if setting.int8:
        against += f" ({dtype_name(dtype)})"
    return Contest(name, _UNIT, against, setting, ours, baseline, details)


def relative_against_absolute(name: str, workload: Workload, setting: Setting) -> Contest:
    """The evaluator on both sides, with the same subnets."""
    device, subnets = setting.device, workload.space.sample(_RELATIVE_SUBNETS, seed=0)
    images = workload.images(workload.sizes(device).images_for_many, device, setting.dtype)
    sides = []
    for each in (workload.with_relative_positions(), workload):
        supernet = each.supernet(device)
        evaluator = Evaluator(supernet, setting.our_dtype, setting.backend)
        _check(name, evaluator, subnets[:1], images, ExtractedModels)
        sides.append(_evaluator_side(each, evaluator, subnets, images, share=True))
    details: dict[str, object] = {"subnets": len(subnets), "images": len(images)}
    return Contest(name, _UNIT, "no relative positions", setting, sides[0], sides[1], details)

"""Builds a latency table: it times steps, and calibrates their sum on whole models."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from s4ext.devices import machine_of
from s4ext.errors import S4Warning
from s4ext.families import Family
from s4ext.latency.coverage import distinct_steps, varied, widened
from s4ext.latency.interpolation import Array, Interpolation, worth_timing
from s4ext.latency.kinds import Described, described
from s4ext.latency.pieces import Entrance, Piece, exported_family, last_as_piece, steps_up_to
from s4ext.latency.rounds import in_turns
from s4ext.latency.stopwatch import loaded, running
from s4ext.latency.table import FORMATS, KIND, LatencyTable, backbone_of
from s4ext.latency.target import Target
from s4ext.space import SearchSpace, Subnet
from s4ext.steps.head import Head
from s4ext.steps.step import Step

MOST_STEPS = 160
TOLERANCE = 0.1

_SECONDS = 15
_UNITS_IN_THE_LARGEST = 2000
# Heads are timed for these too, so that a table can be made without the data.
_CLASSES = (1, 1000)
_NEAREST = 16
# Within a model, a step's weights have often left the caches, but its code has not. So its time is
# about this far from warm to cold, in both runtimes.
_COLDNESS = 0.25
_RIDGE = 0.1
_MOST_EXTRA = 10
"""Microseconds a step. More than that would be the noise in three models' times."""
_MOST_DISTURBED = 0.25
_EXPORTING = 0.75
"""About the share of the time that is not spent on timing."""


def profile(
    space: SearchSpace,
    target: Target | None = None,
    *,
    moves: int = 0,
    on_step: Callable[[int, int], object] | None = None,
) -> LatencyTable:
    """Time a space's steps on this machine. It needs neither weights nor images.

    Up to about 160 distinct steps are timed, and any others are interpolated between those.

    Args:
        space: what the table must cover.
        target: by default PyTorch on the CPU, with one image.
        moves: also cover the spaces that are so many moves away, as `explore` needs.
        on_step: is called with the work that is done, and the total.

    Returns:
        The table. There is also an `S4Warning` if it misses a model that it was calibrated on by
        over 10%, or if the machine was busy.

    Raises:
        S4Error: if this machine cannot run the target.

    Example:
        >>> table = profile(space, Target("onnxruntime", threads=2))
        >>> space.share_within(Budget(latency="20ms", latency_table=table))
    """
    wide = widened(space, moves)
    with running(target) as (target, runtime):
        family, subnets, sites = space.family, _calibrating(space, wide), _sites(wide)
        paths = {own: steps_up_to(*sites[own]) for own in worth_timing(list(sites), MOST_STEPS)}
        owners = {own: exported_family(*sites[own][1:]) for own, path in paths.items() if path}
        entrances = {
            each: Entrance(each, wide.largest, target.batch_size)
            for each in dict.fromkeys(owners.values())
        }

        def pieces() -> Iterator[Piece]:
            yield from (Piece(), *entrances.values())
            for own, owner in owners.items():
                yield last_as_piece(paths[own], entrances[owner].blank_output())

        def advance(share: float) -> None:
            if on_step:
                on_step(round(100 * share), 100)

        advance(0)
        calls, models = [], (loaded(runtime, family, subnet) for subnet in subnets)
        total = len(subnets) + 1 + len(entrances) + len(owners)
        for call in chain(models, runtime.pieces(pieces())):
            calls.append(call)
            advance(_EXPORTING * len(calls) / total)
        rounds = in_turns(calls, _SECONDS, lambda s: advance(_EXPORTING + (1 - _EXPORTING) * s))

    wholes, (idle,), entered, timed = np.split(
        rounds.microseconds, np.cumsum([len(subnets), 1, len(entrances)])
    )
    entering, times = dict(zip(entrances, entered, strict=True)), dict.fromkeys(paths, np.zeros(2))
    for (own, owner), time in zip(owners.items(), timed, strict=True):
        # A model is called once, and the first step bears that call and all that precedes it.
        times[own] = np.maximum(time - idle, 0) + (len(paths[own]) == 1) * entering[owner]
    measured = wholes[:, 1]
    contents = {
        "kind": KIND,
        "format": FORMATS[target.dtype],
        "target": target.stated(),
        "machine": machine_of(target.device),
        "backbone": backbone_of(family),
        "unit": max(round(measured[0] / _UNITS_IN_THE_LARGEST), 1),
        "calibration": [],
        "steps": _by_kind(_calibrated(times, family, subnets, measured)),
    }
    predicted = LatencyTable(contents).predict(family, subnets)
    _warn_of_noise(predicted / measured, rounds.disturbed)
    pairs = zip(predicted.tolist(), measured, strict=True)
    contents["calibration"] = [{"predicted": own, "measured": round(real)} for own, real in pairs]
    return LatencyTable(contents)


def _sites(space: SearchSpace) -> dict[Described, tuple[Step, Family, Subnet]]:
    """Each distinct step, with a subnet that runs it."""
    steps = distinct_steps(space)
    for step, subnet in list(steps.items()):
        if isinstance(step, Head) and step.linear:
            steps |= {replace(step, outputs=classes): subnet for classes in _CLASSES}
    return {described(step): (step, space.family, subnet) for step, subnet in steps.items()}


def _calibrating(space: SearchSpace, wide: SearchSpace) -> list[Subnet]:
    """The largest, a small one, and one halfway between."""
    draws = varied(wide)
    macs, most = space.family.count_macs(draws), space.family.count_macs(space.largest)
    least = np.quantile(macs, 0.1)

    def near(wanted: float) -> list[Subnet]:
        nearest = np.argsort(np.abs(macs - wanted), kind="stable")[:_NEAREST]
        return sorted((draws[i] for i in nearest), key=lambda each: len(space.family.steps(each)))

    # Each step slows an export down, so only the small one has the usual number.
    return list(
        dict.fromkeys([space.largest, near((least + most) / 2)[0], near(least)[_NEAREST // 2]])
    )


def _by_kind(times: Mapping[Described, float]) -> dict[str, Any]:
    kinds: dict[str, Any] = {}
    for step, time in times.items():
        own = kinds.setdefault(step.kind, {"sizes": step.names, "timed": []})
        own["timed"].append([*step.sizes, round(float(time), 1)])
    return kinds


def _calibrated(
    times: Mapping[Described, Array], family: Family, subnets: Sequence[Subnet], measured: Array
) -> dict[Described, float]:
    """From cold and warm times, those whose sums are closest to the whole models'."""
    models = [list(map(described, family.steps(subnet))) for subnet in subnets]

    def sums(values: Array) -> Array:
        """As shares of what was measured."""
        kinds = _by_kind(dict(zip(times, values, strict=True)))
        rows = {kind: np.array(own["timed"]) for kind, own in kinds.items()}
        fits = {kind: Interpolation(own[:, :-1], own[:, -1]) for kind, own in rows.items()}
        totals = [sum(fits[step.kind](step.sizes) for step in steps) for steps in models]
        return np.array(totals) / measured

    cold, warm = np.array(list(times.values())).T
    mixed, is_run = warm + _COLDNESS * (cold - warm), (cold + warm > 0).astype(float)
    # A scale, and a time for each step, which stands for fusions and for a free batch size.
    summed, steps = sums(mixed), sums(is_run)
    design = np.r_[np.c_[summed, steps], [[0, _RIDGE * steps.mean()]]]
    extra = np.linalg.lstsq(design, np.r_[np.ones(len(models)), 0], rcond=None)[0][1]
    most = min(0.5 / steps.max(), _MOST_EXTRA)
    extra = np.clip(extra, -most, most)
    scale = np.mean((1 - extra * steps) / summed)
    return dict(zip(times, np.maximum(scale * mixed + extra * is_run, 0), strict=True))


def _warn_of_noise(predicted: Array, disturbed: float) -> None:
    """`predicted` has shares of the measured times."""
    if (error := np.abs(predicted - 1).max()) > TOLERANCE:
        cause = f"the latency table is off by {error:.0%} for a model that it was calibrated on"
    elif disturbed > _MOST_DISTURBED:
        cause = f"the machine was busy while {disturbed:.0%} of the steps were timed"
    else:
        return
    warnings.warn(f"{cause}. Profile again while nothing else runs", S4Warning, stacklevel=3)

"""The race from a user's words: which rows, engines and types."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from s4ext import __version__
from s4ext.bench import workloads
from s4ext.bench.peers.engine import TYPES, Engine, PyTorch
from s4ext.bench.peers.onnx_runtime import OnnxRuntime
from s4ext.bench.peers.open_vino import OpenVino
from s4ext.bench.peers.race import Failure, Race, Row
from s4ext.bench.peers.results import OURS
from s4ext.bench.peers.task import Task
from s4ext.bench.peers.tensor_rt import TensorRt
from s4ext.bench.peers.tuning import Trial
from s4ext.bench.suite import RANDOM_SUBNETS, hardware, named_setting
from s4ext.devices import named_device
from s4ext.errors import BackendError, S4Error, did_you_mean
from s4ext.space import SearchSpace, Subnet

ENGINES: dict[str, type[Engine]] = {
    kind.name: kind for kind in (OnnxRuntime, OpenVino, TensorRt, PyTorch)
}
ROWS: dict[str, Callable[[SearchSpace], Sequence[Subnet]]] = {
    "small-one": lambda space: [space.center],
    "small-random": lambda space: space.sample(RANDOM_SUBNETS, seed=0),
}


@dataclass(frozen=True)
class Report:
    machine: dict[str, object]
    versions: dict[str, str]
    rows: list[Row]
    missing: dict[str, str]
    """What could not take part, such as an engine that is not installed, and why."""
    failures: list[Failure]
    trials: list[Trial]


def _known(what: str, names: Sequence[str], known: Collection[str]) -> list[str]:
    """No names stand for all."""
    for name in names:
        if name not in known:
            raise S4Error(f"the race has no {what} {name!r}: {did_you_mean(name, known)}")
    return [name for name in known if name in names or not names]


def _installed(names: Sequence[str], device: torch.device) -> tuple[list[str], dict[str, str]]:
    """The engines to run, and the missing ones. Those asked for by name must be there."""
    chosen = _known("engine", names, ENGINES)
    fitting = [name for name in chosen if device.type in ENGINES[name].devices]
    if unfit := [name for name in names if name not in fitting]:
        raise S4Error(f"{unfit[0]} is raced on {ENGINES[unfit[0]].devices[0]}, not on {device}")
    missing = {name: why for name in fitting if (why := ENGINES[name].why_missing(device))}
    present = [name for name in fitting if name not in missing]
    if missing and (names or present == [PyTorch.name]):
        raise S4Error("; ".join(dict.fromkeys(missing.values())))
    return present, missing


def _refusals(types: Sequence[str], device: str, backend: str) -> dict[str, str]:
    """Why the evaluator cannot run in some of the types. Raises if it can run in none."""
    refusals = {}
    for dtype in types:
        try:
            named_setting(device, dtype, backend)
        except BackendError as refusal:
            refusals[dtype] = str(refusal)
    if len(refusals) == len(types):
        raise BackendError(refusals[types[0]])
    return refusals


def run(
    rows: Sequence[str],
    engines: Sequence[str],
    types: Sequence[str],
    *,
    device: str,
    backend: str,
    rounds: int,
    say: Callable[[str], object],
) -> Report:
    """An empty list stands for all. Mistakes are refused before any work."""
    rows, named_types, types = _known("row", rows, ROWS), types, _known("type", types, TYPES)
    place, refusals = named_device(device), _refusals(types, device, backend)
    engines, missing = _installed(engines, place)
    race = Race(Task(workloads.SMALL, place), backend, say)
    for name in engines:
        race.enter(ENGINES[name], types)
    if not race.trials and not race.failures:
        raise S4Error(
            f"nothing to race: {', '.join(engines)} cannot run in {', '.join(types)} here"
        )
    entered = {each.engine for each in race.trials} | {each.engine for each in race.failures}
    idle = (name for name in engines if name not in entered)
    missing |= dict.fromkeys(idle, f"it is not timed in {' or '.join(types)} here")
    expected = {*named_types, *(trial.dtype for trial in race.trials)}
    missing |= {f"{OURS} {dtype}": why for dtype, why in refusals.items() if dtype in expected}
    ours = [dtype for dtype in types if dtype not in refusals]
    timed = [race.row(name, ROWS[name](workloads.SMALL.space), ours, rounds) for name in rows]
    versions = {OURS: __version__, PyTorch.name: str(torch.__version__)} | race.versions
    return Report(hardware(place), versions, timed, missing, race.failures, race.trials)

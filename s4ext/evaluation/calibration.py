"""The `auto` back end: checks the kernels on this device, times them, and keeps the faster."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from s4ext.errors import BackendError, S4Warning
from s4ext.evaluation.retry import is_out_of_memory
from s4ext.evaluation.timing import fastest_runs
from s4ext.evaluation.weights import PreparedWeights
from s4ext.families.step import SideOutputs, Step, widest_sides
from s4ext.ops.pytorch import PYTORCH
from s4ext.ops.tolerance import allowed_error, largest_error
from s4ext.supernet.network import Network

_CHECKED_IMAGES = [0, -1]
_TIMED_RUNS = 4
# In real use a GPU has work queued, which hides the time that a launch takes.
_QUEUED_CALLS = 10
# Only the kernels give the same bits in every batch, so PyTorch must win by more than timing noise:
# by this share of the step's time, and by this share of a whole subnet's.
_STEP_MARGIN, _SUBNET_MARGIN = 0.1, 0.02


def kind_of(step: Step) -> str:
    return type(step).__name__.lower()


def check_choices(choices: Mapping[str, str] | None, network: Network) -> None:
    """Refuse any choices but those that `calibrate` could make for this network."""
    if not choices:
        return
    steps = network.steps(network.typical_subnet)
    kinds = {kind_of(step) for step in [*steps, *widest_sides(steps)] if step.params}
    complete = isinstance(choices, Mapping) and choices.keys() == kinds
    if not complete or any(choice not in ("native", "torch") for choice in choices.values()):
        raise BackendError(
            f'choices are "native" or "torch" for each of {", ".join(sorted(kinds))}, '
            f"not {choices!r}"
        )


def _each(change: Callable[[Tensor], Tensor], x: Any) -> Any:
    return tuple(map(change, x)) if isinstance(x, tuple) else change(x)


def _fault(
    network: Network, step: Step, x: Any, native: PreparedWeights, pytorch: PreparedWeights
) -> str | None:
    """What is wrong with the kernels' result for this step, if anything.

    They run on the whole batch, since its size decides which kernels a GPU launches.
    """
    few = _each(lambda tensor: tensor[_CHECKED_IMAGES], x)
    in_float64 = PreparedWeights(network, PYTORCH, torch.float64)
    exact = step.run(PYTORCH, in_float64, _each(Tensor.double, few))
    allowed = allowed_error(step.run(PYTORCH, pytorch, few), exact, native.dtype)
    try:
        error = largest_error(step.run(native.ops, native, x)[_CHECKED_IMAGES], exact)
    except RuntimeError as failure:
        if is_out_of_memory(failure):
            raise
        return str(failure)
    # Weights that are not finite say nothing about the kernels, and are reported with the logits.
    if error <= allowed or not math.isfinite(allowed):
        return None
    return f"the error is {error:.3g}, and {allowed:.3g} is allowed"


def calibrate(
    network: Network,
    steps: Sequence[Step],
    native: PreparedWeights,
    dtype: torch.dtype,
    batch: int,
) -> dict[str, str]:
    """ "native" or "torch" for each kind of step in this subnet."""
    family, device = network.family, next(network.parameters()).device
    pytorch = PreparedWeights(network, PYTORCH, dtype)
    image = (family.in_chans, family.image_size, family.image_size)
    shape = (batch, *(network.front_end.shape if network.front_end else image))
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(
        device, dtype
    )

    calls = 1 if device.type == "cpu" else _QUEUED_CALLS
    occurrences = Counter(map(kind_of, [*steps, *widest_sides(steps)]))
    choices: dict[str, str] = {}
    seconds: dict[str, list[float]] = {}

    def run(step: Step, x: Any) -> Tensor:
        kind = kind_of(step)
        if step.params and kind not in choices:
            fault = _fault(network, step, x, native, pytorch)
            choices[kind] = "torch" if fault else "native"
            if fault:
                message = f"the native {kind} kernels failed their check on {device} ({fault})"
                warnings.warn(f"{message}: using PyTorch for them", S4Warning, stacklevel=2)
            else:
                works = [partial(step.run, each.ops, each, x) for each in (native, pytorch)]
                fastest = fastest_runs(works, device, _TIMED_RUNS, calls)
                seconds[kind] = [occurrences[kind] * each for each in fastest]
        weights = native if choices.get(kind) == "native" else pytorch
        return step.run(weights.ops, weights, x)

    sides = SideOutputs(widest_sides(steps), partial(run, x=x))
    for step in steps:
        x = run(step, sides.with_input(step, x))

    total = sum(map(min, seconds.values()))
    for kind, (native_seconds, torch_seconds) in seconds.items():
        margin = max(_STEP_MARGIN * native_seconds, _SUBNET_MARGIN * total)
        if torch_seconds < native_seconds - margin:
            choices[kind] = "torch"
    return choices

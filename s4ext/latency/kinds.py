"""Describes any step by what decides its time: a kind, and the sizes within that kind.

Both come from the step's fields, so a new step or family needs nothing of its own.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

from s4ext.families import Family
from s4ext.steps.step import Step

WORK = ("macs", "params", "output_elements", "scratch_elements")
"""The last sizes of every kind. Time is close to linear in them."""

# These change a supernet's weights or values, and nothing that its exported models do.
_UNTIMED = {"refit", "eps", "stored_grid"}
_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Described(NamedTuple):
    kind: str
    names: tuple[str, ...]
    sizes: tuple[float, ...]


def described(step: Step) -> Described:
    """A number that is 0 counts towards the kind, since it usually turns some work off."""
    options, sizes = [], {}
    for name, value in _leaves(step, ""):
        if isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0:
            sizes[name] = value if isinstance(value, int) else float(value)
        elif value is not None and value is not False:
            options.append(f"{name}={getattr(value, '__qualname__', value)}")
    sizes = {name: size for name, size in sizes.items() if name not in WORK}
    kind = f"{type(step).__name__}({', '.join([*sizes, *options])})"
    sizes |= {"tensors": len(step.shapes())} | {name: getattr(step, name) for name in WORK}
    return Described(kind, tuple(sizes), tuple(sizes.values()))


def anonymous(step: Step) -> Hashable:
    """Equal for steps that differ only in their block. It is much quicker than `described`."""
    return type(step), *[_unnumbered(getattr(step, name)) for name in _timed_fields(type(step))]


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    # What matters of a family shows in the step's work and tensors. Its classes, for one, do not.
    if isinstance(value, Family):
        return
    if is_dataclass(value) and not isinstance(value, type):
        for name in _timed_fields(type(value)):
            yield from _leaves(getattr(value, name), f"{path}.{name}".lstrip("."))
    elif isinstance(value, tuple):
        for index, each in enumerate(value):
            yield from _leaves(each, f"{path}.{index}")
    else:
        yield path, _unnumbered(value)


@cache
def _timed_fields(kind: Any) -> tuple[str, ...]:
    return tuple(each.name for each in fields(kind) if each.name not in _UNTIMED)


def _unnumbered(value: Any) -> Any:
    return _without_numbers(value) if type(value) is str else value


@cache
def _without_numbers(name: str) -> str:
    return _BLOCK_NUMBER.sub("N", name)

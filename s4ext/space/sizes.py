"""Sizes of subnets, and the tables from which the enumerator works."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from s4ext import _space
from s4ext.errors import BudgetError, S4Error
from s4ext.space.budget import RULES, Budget, limits_of
from s4ext.space.encoding import DEPTH, WIDTH, Encoding
from s4ext.space.layout import Decision, Layout, SizedStep, Value
from s4ext.space.steps import outline_of, steps_of
from s4ext.space.subnet import Subnet
from s4ext.space.subnets import Subnets
from s4ext.space.values import Number, exact, is_collection, shown

MEASURES = ("params", "paper_params", "macs")

_Call = tuple[Callable[..., SizedStep], tuple[Any, ...]]


def count(layout: Layout[Any], subnets: Subnet | Iterable[Subnet], what: str) -> NDArray[np.int64]:
    """Each subnet's "params", "paper_params" or "macs".

    A single subnet gives a `numpy.int64` scalar. `Subnets` of this family are counted in C++.
    """
    if what not in MEASURES:
        raise S4Error(f"can count {', '.join(MEASURES)}, not {shown(what)}")
    if isinstance(subnets, Subnet):
        size: NDArray[np.int64] = count(layout, [subnets], what)[0]
        return size
    if isinstance(subnets, Subnets) and subnets._encoding.family == layout:
        return table_of(subnets._encoding).count(subnets._genes, MEASURES.index(what))
    if not is_collection(subnets):
        raise S4Error(f"expected a Subnet or a sequence of them, not {shown(subnets)}")
    sizes = [sum(getattr(step, what) for step in steps_of(layout, subnet)) for subnet in subnets]
    check_size(max(sizes, default=0))
    return np.array(sizes, dtype=np.int64)


def fits(subnets: Subnets, budget: Budget) -> NDArray[np.bool_]:
    least, most, most_macs = limits_of(budget)
    params, macs = (count(subnets._encoding.family, subnets, what) for what in ("params", "macs"))
    return (least <= params) & (params <= most) & (macs <= most_macs)


@lru_cache(maxsize=256)
def table_of(encoding: Encoding) -> _space.SizeTable:
    family, choices = encoding.family, encoding.choices
    shapes = len(choices[WIDTH]), len(choices[DEPTH])
    fixed = np.zeros((*shapes, len(MEASURES)), dtype=np.int64)
    most = max(encoding.radices[2:])
    options = np.zeros((*shapes, len(encoding.radices), most, len(MEASURES)), dtype=np.int64)
    for w, d in np.ndindex(shapes):
        shape = family, choices[WIDTH][w], choices[DEPTH][d]
        fixed[w, d] = fixed_sizes(*shape)
        for k in range(2, len(choices)):
            sizes = block_sizes(*shape, family.dimensions[k], choices[k])
            target = options[w, d, encoding.columns[k].start :, : len(choices[k])]
            np.add.at(target, encoding.offsets[d], sizes)
    try:
        return _space.size_table(encoding.radices, encoding.used, fixed, options)
    except OverflowError as error:
        raise S4Error(f"this space is too large to count: {error}") from None


@lru_cache(maxsize=4)
def fitting_of(encoding: Encoding, budget: Budget) -> _space.FittingSubnets:
    with _within_table_limit(budget):
        return table_of(encoding).within(limits_of(budget))


def allowed_among(encodings: Sequence[Encoding], budget: Budget) -> list[int]:
    """The positions of the spaces whose subnet by the budget's rule meets the upper limits."""
    rule, (_, params, macs) = RULES.index(budget.rule), limits_of(budget)
    # Only that subnet's sizes are read, and a whole table is large.
    tables = [
        table_of(replace(each, choices=tuple((c[(len(c) - 1) * rule // 2],) for c in each.choices)))
        for each in encodings
    ]
    return _space.legal_spaces(tables, rule, (0, params, macs))


@contextmanager
def _within_table_limit(budget: Budget) -> Iterator[None]:
    try:
        yield
    except _space.TooManyEdges:
        raise BudgetError(
            f"this space has too many different sizes near {budget}: the exact table would pass "
            f"{_space.MAX_EDGES:,} entries. Use fewer choices, evenly spaced ones, or one limit"
        ) from None


@lru_cache(maxsize=1024)
def fixed_sizes(family: Layout[Any], embed_dim: int, depth: int) -> NDArray[np.int64]:
    items = outline_of(family, embed_dim, depth).items
    return _sizes([step for step in items if not isinstance(step, Decision)]).sum(axis=0)


@lru_cache(maxsize=4096)
def block_sizes(
    family: Layout[Any], embed_dim: int, depth: int, dimension: str, values: tuple[Number, ...]
) -> NDArray[np.int64]:
    """[blocks, values, measures]"""
    outline = outline_of(family, embed_dim, depth)
    makers = {d.block: d.step for d in outline.decisions.values() if d.dimension == dimension}
    sizes = np.stack([_option_sizes(_call_of(makers[block]), values) for block in outline.blocks])
    check_size(max(map(sum, sizes.max(axis=1).T.tolist())))
    return sizes


def _call_of(maker: Callable[[Value], SizedStep]) -> _Call:
    """Partial functions never compare equal, though most blocks have the same at every depth."""
    if isinstance(maker, partial) and not maker.keywords:
        with suppress(TypeError):
            hash(call := (maker.func, maker.args))
            return call
    return partial(maker), ()


@lru_cache(maxsize=4096)
def _option_sizes(call: _Call, values: tuple[Number, ...]) -> NDArray[np.int64]:
    return np.array([_step_sizes(call, value) for value in values], dtype=np.int64)


@lru_cache(maxsize=1 << 15)
def _step_sizes(call: _Call, value: Number) -> tuple[int, int, int]:
    function, arguments = call
    step = function(*arguments, exact(value))
    check_size(max(sizes := (step.params, step.paper_params, step.macs)))
    return sizes


def _sizes(steps: Sequence[SizedStep]) -> NDArray[np.int64]:
    """[steps, measures], which can be summed over steps without overflow."""
    rows = [(step.params, step.paper_params, step.macs) for step in steps]
    check_size(max(map(sum, zip(*rows, strict=True)), default=0))
    return np.array(rows, dtype=np.int64).reshape(-1, len(MEASURES))


def check_size(size: int) -> None:
    if size > _space.MAX_SIZE:
        raise S4Error(f"a size of {shown(size)} is too large to count: the limit is 2^61")

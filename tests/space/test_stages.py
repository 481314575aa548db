"""Dimensions that together select a stage's steps, against brute force."""

import math
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import pytest
from scipy import stats

from s4ext import Budget, Dimension, S4Error, SearchSpace, Subnet, _space
from s4ext.space import Decision, Layout, StageDecision, count
from tests.space.layouts import Step

TIED = ("depth", "heads", "window")


@dataclass(frozen=True)
class Staged(Layout):
    """No cost is a sum over dimensions, and `heads` also selects a step of its own."""

    stages: int = 2
    dimensions = (Dimension("width", "network"), *(Dimension(name, "stage") for name in TIED))

    def layout(self, *, width):
        items = [Step("stem", 3 * width, 7)]
        for stage in range(self.stages):
            items.append(StageDecision(TIED, stage, partial(blocks, width + stage)))
            items.append(Decision("heads", stage, lambda heads: Step("end", 5 * heads, 1)))
        return items


def blocks(width, depth, heads, window):
    return [Step("block", heads * (width + window**2), 1 + window % 3)] * depth


def costs_of(width, depth, heads, window):
    params, macs = 3 * width, 21 * width
    for stage, (d, h, w) in enumerate(zip(depth, heads, window, strict=True)):
        weights = d * h * (width + stage + w**2)
        params, macs = params + weights + 5 * h, macs + weights * (1 + w % 3) + 5 * h
    return {"params": params, "macs": macs}


def fits(values, limits):
    costs = costs_of(**values)
    return all(costs[name] <= most for name, most in limits.items())


def random_space(rng, stages):
    def choices():
        return sorted(rng.sample(range(1, 6), rng.choice([1, 2, 2])))

    per_block = rng.random() < 0.8
    own = {
        name: [choices() for _ in range(stages)] if per_block and rng.random() < 0.7 else choices()
        for name in TIED
    }
    return SearchSpace(Staged(stages), width=choices(), per_block=per_block, **own)


def random_limits(rng, subnet):
    costs = costs_of(**subnet.to_dict())
    names = rng.sample(list(costs), rng.choice([1, 2]))
    return {name: round(costs[name] * rng.uniform(1, 1.6)) for name in names}


def listed(space):
    def rows(own):
        if isinstance(own[0], tuple):
            return product(*own)
        return product(own, repeat=2) if space.per_block else zip(own, own, strict=True)

    values = product(space.choices["width"], *(rows(space.choices[name]) for name in TIED))
    return [dict(zip(space.dimensions, each, strict=True)) for each in values]


@pytest.mark.parametrize("seed", range(12))
def test_counts_shares_draws_and_the_cheapest_are_those_of_a_list(seed):
    rng = random.Random(seed)
    space = random_space(rng, 2)
    limits, every = random_limits(rng, space.sample(1, seed)[0]), listed(space)
    budget, fitting = Budget(**limits), [Subnet(**own) for own in every if fits(own, limits)]
    assert space.num_subnets == len(every)
    assert space.share_within(budget) == pytest.approx(len(fitting) / len(every), abs=1e-12)
    found = space.all_subnets(budget)
    assert Counter(found) == Counter(fitting)
    expected = [costs_of(**subnet.to_dict())["macs"] for subnet in found]
    assert count(space.family, found, "macs").tolist() == expected
    assert count(space.family, list(found), "macs").tolist() == expected

    drawn = Counter(space.sample(20 * len(fitting), seed, budget))
    assert drawn.keys() == set(fitting)
    assert len(drawn) == 1 or stats.chisquare(list(drawn.values())).pvalue > 1e-4

    def loss(name, stage, value):
        return math.sin(seed + len(name) * value * (3 + (stage or 0)))

    def total(subnet):
        own = (loss(name, *each) for name in TIED for each in enumerate(getattr(subnet, name)))
        return loss("width", None, subnet.width) + sum(own)

    best = space.cheapest(loss, budget, 3)
    assert set(best) <= set(fitting)
    assert list(map(total, best)) == pytest.approx(sorted(map(total, fitting))[:3])


def legal_moves(space, limits, rule):
    """From the numbers alone, with no space built."""
    axes, steps, legal = space.axes, space.steps, []
    own = {k: v[-1] if rule == "largest" else v[0] for k, v in axes.items()}
    options = [
        [move for move in (-1, 0, 1) if (steps[k] or not move) and v[0] + move * steps[k] > 0]
        for k, v in axes.items()
    ]
    for direction in product(*options):
        at = {k: own[k] + move * steps[k] for k, move in zip(axes, direction, strict=True)}
        stages = range(space.family.stages)
        values = {name: [at.get(name) or at[f"{name}.{i}"] for i in stages] for name in TIED}
        if any(direction) and fits(values | {"width": at["width"]}, limits):
            legal.append(direction)
    return legal


def test_the_best_move_is_the_best_of_all_directions():
    outcomes = Counter()
    for seed in range(24):
        rng = random.Random(seed)
        space, rule = random_space(rng, 4), rng.choice(["smallest", "largest"])
        limits = random_limits(rng, getattr(space, rule))
        limits = {name: round(most * rng.choice([0.6, 1])) for name, most in limits.items()}
        legal = legal_moves(space, limits, rule)
        for refuses in (False, True):
            gains = [rng.gauss(0.5, 1) ** 3 for _ in space.axes]
            allowed = np.reshape(legal, (-1, len(gains)))
            firsts = np.array([own[0] for own in space.axes.values()])
            if refuses:
                allowed = allowed[(firsts + allowed * [*space.steps.values()]).sum(1) % 3 > 0]
            cosines = allowed @ gains / np.linalg.norm(allowed, axis=1)
            found = space.best_move(
                dict(zip(space.axes, gains, strict=True)),
                Budget(**limits, rule=rule),
                (lambda other: sum(own[0] for own in other.axes.values()) % 3) if refuses else None,
            )
            outcomes[found is None] += 1
            best = cosines.max(initial=0)
            assert found == (tuple(allowed[cosines.argmax()]) if best > 1e-9 else None), seed
    assert outcomes[False] > 24 and outcomes[True] > 0


def test_too_many_combinations_in_a_stage_are_refused():
    with pytest.raises(S4Error, match="depth, heads, window make 256 combinations in one stage"):
        SearchSpace(Staged(), width=1, depth=range(1, 9), heads=range(1, 9), window=range(1, 5))


class Asked:
    """A table that is no `Shape`."""

    def __init__(self, cheapest):
        self.cheapest = cheapest


SHAPE = _space.shape(np.array([0]), [np.array([[1], [2]])] * 2)
SLOTS = [[[], [(0, 1)]], [[], [(1, 1)]]]


def moves_of(table=SHAPE, slots=SLOTS, gains=(0.6, 0.8), most=4, is_allowed=any):
    return _space.best_moves([(table, [], slots)], np.array([gains]), [(0, most)], is_allowed)


@pytest.mark.parametrize("table", [SHAPE, Asked(SHAPE.cheapest)])
def test_any_table_with_a_cheapest_serves_the_move(table):
    assert [moves_of(table, most=most)[0] for most in (2, 3, 4)] == [None, [0, 1], [1, 1]]


@pytest.mark.parametrize(
    "wrong",
    [
        {"slots": SLOTS[:1]},
        {"slots": [SLOTS[0], [[], [(2, 1)]]]},
        {"gains": (math.nan, 0)},
        {"is_allowed": None},
        {"table": Asked(lambda *_: [(-1, [0, 2])])},
        {"table": Asked(lambda *_: [(-1, [0, -1])])},
    ],
)
def test_the_extension_checks_a_moves_arguments(wrong):
    with pytest.raises(ValueError, match=r"shift|gain|function|pick"):
        moves_of(**wrong)


def test_endless_refusals_end_in_an_error():
    slots = [[[], [(axis, 1)]] for axis in range(13)]
    shape = _space.shape(np.array([0]), [np.array([[1], [2]])] * 13)
    with pytest.raises(_space.TooManyRefusals):
        moves_of(shape, slots, [13**-0.5] * 13, 26, lambda _: False)

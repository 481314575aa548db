"""Spaces of the size that shrinking a pretrained ViT makes, against plain dynamic programmes."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

from s4ext import Budget, SearchSpace, Subnet, ViT
from s4ext.space import count

FAMILY = ViT(by_channels=True)
UNITS = {"num_heads": 1, "mlp_channels": 64}


def sizes_by_totals(depth, heads, channels):
    """Each cost at [heads, channels / 64] in all blocks together, where none is skipped."""

    def cost(name, more_heads, more_channels):
        values = {"num_heads": 1 + more_heads, "mlp_channels": 64 * (1 + more_channels)}
        return int(count(FAMILY, Subnet(768, depth, **values), name))

    above = np.arange(heads)[:, None] - depth, np.arange(channels) - depth
    return {
        name: cost(name, 0, 0)
        + above[0] * ((cost(name, 1, 0) - cost(name, 0, 0)) // depth)
        + above[1] * ((cost(name, 0, 1) - cost(name, 0, 0)) // depth)
        for name in FAMILY.costs
    }


def least_by_total(losses):
    """`losses` is [blocks, units - 1]."""
    least = np.zeros(1)
    for row in losses:
        shifted = [
            np.pad(least + loss, (units, len(row) - units), constant_values=np.inf)
            for units, loss in enumerate(row, 1)
        ]
        least = np.min(shifted, axis=0)
    return least


@pytest.mark.parametrize("shares", [{"params": 0.5}, {"macs": 0.6}, {"params": 0.5, "macs": 0.507}])
def test_cheapest_and_share_over_the_whole_range(shares):
    depth, most = 24, {"num_heads": 16, "mlp_channels": 64}
    choices = {name: UNITS[name] * np.arange(1, n + 1) for name, n in most.items()}
    space = SearchSpace(FAMILY, embed_dim=768, depth=depth, **choices)
    limits = {k: int(count(FAMILY, space.largest, k) * share) for k, share in shares.items()}
    budget, rng = Budget(**limits), np.random.default_rng(0)
    losses = {k: rng.exponential(size=(depth, n)).cumsum(1)[:, ::-1] / n for k, n in most.items()}
    least = [least_by_total(table) for table in losses.values()]
    sizes = sizes_by_totals(depth, *map(len, least))
    fits = np.all([sizes[name] <= limit for name, limit in limits.items()], axis=0)

    def loss(name, block, value):
        return 0 if block is None else losses[name][block, value // UNITS[name] - 1]

    best = space.cheapest(loss, budget)[0]
    total = sum(loss(k, *each) for k in most for each in enumerate(getattr(best, k)))
    assert budget.allows(FAMILY, best)
    assert total == pytest.approx(np.add.outer(*least)[fits].min(), rel=1e-12)

    chances = [np.ones(1), np.ones(1)]
    for _, (k, n) in product(range(depth), enumerate(most.values())):
        chances[k] = np.convolve(chances[k], [0, *[1 / n] * n])
    assert space.share_within(budget) == pytest.approx(np.outer(*chances)[fits].sum(), rel=1e-10)


def test_draws_are_the_same_after_the_sampler_forgets_its_graph():
    choices = {"num_heads": range(17), "mlp_channels": range(0, 4097, 64)}
    space = SearchSpace(FAMILY, embed_dim=768, depth=18, **choices)
    budget = Budget(params="45M", macs="9.5G")
    first = space.sample(10_000, 1, budget)
    assert budget.allows(FAMILY, first).all()
    assert space.sample(2000, 1, budget) == first[:2000]


def local_space(depth, rng):
    heads = [rng.integers(3) + np.arange(3) for _ in range(depth)]
    channels = [64 * rng.integers(1, 4) * (rng.integers(9) + np.arange(3)) for _ in range(depth)]
    return SearchSpace(FAMILY, embed_dim=768, depth=depth, num_heads=heads, mlp_channels=channels)


def test_the_best_move_of_many_axes_is_that_of_a_dynamic_programme():
    rng = np.random.default_rng(1)
    space = local_space(13, rng)
    center = int(FAMILY.count_macs(space.center))
    gains = {axis: rng.normal(1, 1) for axis, step in space.steps.items() if step}
    # {(axes shifted, multiply-adds added): the most gain}
    reached = {(0, 0): 0.0}
    for axis, gain in gains.items():
        low, middle, high = space.axes[axis]
        added = {
            move: int(FAMILY.count_macs(space.with_choice(space.center, axis, value))) - center
            for move, value in [(-1, low), (0, middle), (1, high)]
            if low or move >= 0
        }
        before, reached = reached, {}
        for ((n, macs), total), move in product(before.items(), added):
            key = n + abs(move), macs + added[move]
            reached[key] = max(reached.get(key, -math.inf), total + move * gain)
    for room in (-(10**8), 0, 10**8):
        best = max(g / math.sqrt(n) for (n, macs), g in reached.items() if n and macs <= room)
        budget = Budget(macs=center + room)
        direction = dict(zip(space.axes, space.best_move(gains, budget), strict=True))
        gained = sum(gain * direction[axis] for axis, gain in gains.items())
        assert gained / np.linalg.norm(list(direction.values())) == pytest.approx(best, rel=1e-9)
        assert space.shifted(direction).is_legal(budget)


@dataclass(frozen=True, kw_only=True)
class Timed(ViT):
    costs = ("params", "macs", "latency")

    def cost(self, step, name):
        """No two sums of these coincide."""
        return int(step.macs**0.9) + step.params**2 % 9973 if name == "latency" else step.cost(name)


def test_cheapest_needs_no_table_of_an_irregular_cost():
    family = Timed(by_channels=True)
    choices = {"num_heads": range(17), "mlp_channels": range(0, 4097, 64)}
    space = SearchSpace(family, embed_dim=768, depth=24, **choices)
    budget = Budget(latency=count(family, space.center, "latency"), params="80M")
    scales = np.random.default_rng(2).exponential(size=24)

    def loss(name, block, value):
        return 0 if block is None else scales[block] / (1 + value / UNITS[name])

    found = space.cheapest(loss, budget, 5)
    totals = [sum(loss(k, *v) for k in UNITS for v in enumerate(getattr(s, k))) for s in found]
    assert budget.allows(family, found).all() and totals == sorted(totals) and len(set(found)) == 5
    for name, block in product(UNITS, range(24)):
        larger = found[0].to_dict()
        larger[name][block] += UNITS[name]
        assert Subnet(**larger) not in space or not budget.allows(family, Subnet(**larger))

"""Spaces in which a block's cost depends on the tokens that earlier blocks left."""

import math
import random
from collections import Counter
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

from s4ext import Budget, BudgetError, SearchSpace, Subnet, ViT
from s4ext.space import count
from s4ext.space.chain import shares, table
from s4ext.space.chain.table import Estimate
from s4ext.space.costs import shapes_of

BLOCKS = ("num_heads", "mlp_channels", "merged_tokens")
OPTIONS = {"by_channels": True, "resizes": True, "merges": True}
SMALL = ViT(image_size=20, patch_size=4, num_classes=3, head_dim=4, **OPTIONS)


@dataclass(frozen=True, kw_only=True)
class Timed(ViT):
    """With a cost in coarse units, which is proportional to no other."""

    costs = ("params", "macs", "ticks")

    def cost(self, step, name):
        return round(step.macs**0.75 / 30_000) if name == "ticks" else step.cost(name)


def small_space(seed):
    rng = random.Random(seed)
    per_block = seed % 3 > 0
    choices = {
        "num_heads": rng.sample(range(4), 2),
        "mlp_channels": rng.sample(range(0, 40, 5), 1 + seed % 2),
        "merged_tokens": rng.sample(range(14), 3),
    }
    depth = [1, 3 - seed % 2 * per_block]
    return SearchSpace(
        SMALL, embed_dim=8, depth=depth, image_size=[12, 20], per_block=per_block, **choices
    )


def every_subnet(space):
    """Each with its chance."""
    found, choices = {}, space.choices
    for depth, size in product(choices["depth"], choices["image_size"]):
        own = [product(choices[k], repeat=depth) if space.per_block else choices[k] for k in BLOCKS]
        picks = list(product(*own))
        for pick in picks:
            subnet = Subnet(8, depth, image_size=size, **dict(zip(BLOCKS, pick, strict=True)))
            found[subnet] = 1 / 4 / len(picks)
    return found


def macs_by_hand(subnet):
    width, patches = subnet.embed_dim, (subnet.image_size // 4) ** 2
    total = 48 * patches * width + 3 * width
    wanted = np.broadcast_to(subnet.merged_tokens, subnet.depth).tolist()
    for heads, hidden, merged in zip(subnet.num_heads, subnet.mlp_channels, wanted, strict=True):
        total += 4 * heads * (patches + 1) * (4 * width + 2 * (patches + 1))
        if merged := min(merged, patches // 2):
            total += 4 * (patches // 2) * (patches - patches // 2)
        patches -= merged
        total += 2 * (patches + 1) * width * hidden
    return total


def budgets(sizes, rng):
    params, macs = (sorted(own) for own in zip(*sizes, strict=True))
    low, high = sorted(rng.sample(macs, 2))
    yield from (Budget(), Budget(macs=macs[0]), Budget(macs=macs[0] - 1), Budget(min_macs=macs[-1]))
    yield from (Budget(macs=high), Budget(min_macs=low, macs=high), Budget(min_macs=low, macs=low))
    yield Budget(params=rng.choice(params))
    yield Budget(params=rng.choice(params), macs=high)
    yield Budget(min_params=rng.choice(params), macs=low)


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_small_spaces_agree_with_brute_force(seed):
    space, rng = small_space(seed), random.Random(seed)
    chances = every_subnet(space)
    sizes = {s: (int(SMALL.count_params(s)), macs_by_hand(s)) for s in chances}
    listed = space.all_subnets()
    assert SMALL.count_macs(listed).tolist() == [sizes[s][1] for s in listed]
    assert SMALL.count_macs(list(listed[::7])).tolist() == [sizes[s][1] for s in listed[::7]]
    steps = space.distinct_steps()
    assert steps.keys() == {step for s in chances for step in SMALL.steps(s)}
    assert all(step in SMALL.steps(subnet) for step, subnet in steps.items())

    def loss(*key):
        return random.Random(f"{key} {seed}").uniform(-1, 1)

    losses = {
        s: loss("depth", None, s.depth)
        + loss("image_size", None, s.image_size)
        + sum(loss(k, i, v) for k in BLOCKS for i, v in enumerate(getattr(s, k)))
        for s in listed
    }
    for budget in budgets(sizes.values(), rng):
        limits = [budget.limits.get(name, (0, math.inf)) for name in ("params", "macs")]
        fit = {
            subnet
            for subnet, own in sizes.items()
            if all(low <= n <= high for n, (low, high) in zip(own, limits, strict=True))
        }
        assert space.share_within(budget) == pytest.approx(sum(map(chances.get, fit)), rel=1e-12)
        assert Counter(space.all_subnets(budget)) == Counter(fit)
        if not fit:
            with pytest.raises(BudgetError):
                space.sample(1, budget=budget)
            continue
        assert set(space.sample(20, budget=budget)) <= fit
        best = space.cheapest(loss, budget, count=3)
        assert set(best) <= fit
        assert list(map(losses.get, best)) == pytest.approx(sorted(map(losses.get, fit))[:3])


@pytest.mark.parametrize("window", [(0, 0.15), (0.9, 1), (0.6, 0.6)])
def test_draws_follow_the_conditioned_distribution(window):
    space = small_space(1)
    chances = every_subnet(space)
    low, high = np.quantile(list(map(macs_by_hand, chances)), window, method="nearest").tolist()
    fit = {s: chance for s, chance in chances.items() if low <= macs_by_hand(s) <= high}
    budget = Budget(min_macs=low, macs=high)
    drawn = space.sample(6000, seed=1, budget=budget)
    assert space.sample(50, seed=1, budget=budget) == drawn[:50]
    seen, scale = Counter(drawn), len(drawn) / sum(fit.values())
    assert seen.keys() <= fit.keys()
    chi_square = sum(
        (seen[s] - scale * chance) ** 2 / (scale * chance) for s, chance in fit.items()
    )
    assert chi_square < len(fit) + 4 * math.sqrt(2 * len(fit))


def test_a_listing_that_meets_dead_ends_is_still_complete(monkeypatch):
    space = small_space(1)
    size = int(SMALL.count_macs(space.center))
    fit = {subnet for subnet in every_subnet(space) if macs_by_hand(subnet) == size}
    fitting = space._fitting(Budget(min_macs=size, macs=size))
    listed = table.FittingChains._listed

    def impatient(self, limit, detours):
        return None if detours == table._FEW_DETOURS else listed(self, limit, detours)

    monkeypatch.setattr(table.FittingChains, "_listed", impatient)
    assert len(fitting.first(1)) == 1
    assert {space._encoding.decode(row.tolist()) for row in fitting.first(100)} == fit


@pytest.mark.parametrize("count", [1, 5, 40])
def test_a_beam_that_must_widen_finds_the_cheapest(count):
    choices = {"num_heads": [1, 2, 3], "mlp_channels": [7, 16, 30], "merged_tokens": [0, 2, 5]}
    space = SearchSpace(SMALL, embed_dim=8, depth=3, image_size=20, **choices)
    listed, rng = space.all_subnets(), np.random.default_rng(count)
    genes = space._encoding.genes[3:]
    # Losses that nearly follow the sizes leave many paths close to the bound.
    scales = {"num_heads": -8.0, "mlp_channels": -0.4, "merged_tokens": 2.0}
    losses = [scales[gene.dimension] * np.array(gene.choices) + rng.random(3) for gene in genes]
    by_key = {
        (gene.dimension, *gene.places, value): loss
        for gene, own in zip(genes, losses, strict=True)
        for value, loss in zip(gene.choices, own, strict=True)
    }

    def totals(subnets):
        return sum(own[column] for own, column in zip(losses, subnets._genes.T[3:], strict=True))

    macs, params = (int(own(space.center)) for own in (SMALL.count_macs, SMALL.count_params))
    for limits in ({}, {"params": params}, {"min_params": params + 200}, {"min_macs": macs - 99}):
        budget = Budget(macs=macs, **limits)
        best = space.cheapest(lambda *key: by_key.get(key, 0), budget, count)
        expected = np.sort(totals(listed[budget.allows(SMALL, listed)]))[:count]
        assert totals(best) == pytest.approx(expected)


@pytest.mark.parametrize("rule", ["smallest", "center", "largest"])
def test_the_best_move_is_the_best_neighbour(rule):
    choices = {"num_heads": [1, 2], "mlp_channels": [8, 16], "merged_tokens": [[2, 5], [1, 2]]}
    space = SearchSpace(SMALL, embed_dim=8, depth=2, image_size=[12, 16], **choices)
    budget = Budget(macs=int(SMALL.count_macs(getattr(space, rule))), rule=rule)
    gains = np.random.default_rng(0).uniform(0.1, 1, len(space.axes))
    gains *= [-1 if "merged" in axis else 1 for axis in space.axes]
    best = max(space.neighbors(budget), key=lambda move: gains @ move / np.linalg.norm(move))
    assert space.best_move(dict(zip(space.axes, gains, strict=True)), budget) == best


def test_the_largest_subnet_merges_least_and_a_refusal_proposes_more():
    fixed = {"embed_dim": 8, "depth": 3, "num_heads": 2, "mlp_channels": 8, "image_size": 20}
    space = SearchSpace(SMALL, merged_tokens=[1, 2, 3], **fixed)
    assert [s.merged_tokens[0] for s in (space.largest, space.center, space.smallest)] == [1, 2, 3]
    with pytest.raises(BudgetError, match=r"shift has merged_tokens=\[2, 3, 4\]"):
        space.check_legal(Budget(macs=int(SMALL.count_macs(space.center)) - 1))


@pytest.fixture(scope="module")
def vit_b():
    blocks = {"num_heads": [6, 9, 12], "mlp_channels": [1536, 2304, 3072]}
    sizes = {"embed_dim": 768, "depth": 12, "image_size": 224, "merged_tokens": [0, 8, 16]}
    return SearchSpace(Timed(**OPTIONS), **blocks, **sizes)


def ticks_within(space, limit):
    """By a plain table of chances, for each number of tokens and each total."""
    chances = {0: np.eye(1, limit + 1)[0]}
    ((chain, _),) = shapes_of(space._encoding, ("ticks",)).values()
    for targets, sizes in chain.layers:
        before, chances = chances, {}
        for (node, _), target, size in zip(
            np.ndindex(targets.shape), targets.flat, sizes.flat, strict=True
        ):
            row = chances.setdefault(target, np.zeros(limit + 1))
            row[size:] += before[node][: limit + 1 - size] / targets.shape[1]
    return chances[0].sum()


def test_a_large_space_has_an_exact_share_of_a_coarse_cost(vit_b, monkeypatch):
    limit = int(0.5 * count(vit_b.family, vit_b.largest, "ticks"))
    exact = vit_b.share_within(Budget(ticks=limit))
    assert type(exact) is float and exact == pytest.approx(ticks_within(vit_b, limit), rel=1e-9)
    monkeypatch.setattr(shares, "_MAX_PATHS", 0)
    ((chain, _),) = shapes_of(vit_b._encoding, ("ticks",)).values()
    assert isinstance(estimate := chain.share([(0, limit)]), Estimate)
    assert estimate == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize(
    "limits",
    [{"macs": "5.5G"}, {"macs": "9G", "params": "60M"}, {"macs": "9G", "min_params": "75M"}],
)
def test_a_large_space_draws_and_finds_the_cheapest(vit_b, limits):
    budget, family = Budget(**limits), vit_b.family
    drawn = vit_b.sample(200, budget=budget)
    assert budget.allows(family, list(drawn[:20])).all() and budget.allows(family, drawn).all()
    assert 0 < vit_b.share_within(budget) < 1
    assert len(np.unique(vit_b._fitting(budget).first(500), axis=0)) == 500

    def loss(name, block, value):
        scale = {"num_heads": -1 / 12, "mlp_channels": -1 / 2000, "merged_tokens": 1 / 20}
        return scale.get(name, 0) * value * random.Random(f"{name}{block}").uniform(0.5, 2)

    def total(subnet):
        return sum(loss(k, i, v) for k in BLOCKS for i, v in enumerate(getattr(subnet, k)))

    best = vit_b.cheapest(loss, budget)[0]
    changed = [
        Subnet(**best.to_dict() | {k: [*own[:i], value, *own[i + 1 :]]})
        for k in BLOCKS
        for own in [getattr(best, k)]
        for i, value in product(range(12), vit_b.choices[k])
    ]
    assert budget.allows(family, best)
    rivals = [s for s in changed if budget.allows(family, s)] + list(drawn[:20])
    assert total(best) == min(map(total, rivals))

"""Spaces with an axis for each block, searched around a start subnet."""

import itertools
import json

import numpy as np
import pytest

from s4ext import Budget, S4Error, SearchSpace, Subnet, ViT, evolve, explore
from tests.search.scorers import Recorder, linear
from tests.search.shrunk import Shrunk
from tests.space.layouts import plain_space

FAMILY = ViT(image_size=8, patch_size=4, head_dim=8, num_classes=10)


def small_space(**options):
    blocks = {"num_heads": [[2, 3, 4]] * 2, "mlp_ratio": [[1, 2, 3]] * 2}
    return SearchSpace(FAMILY, embed_dim=32, depth=2, **blocks, **options)


@pytest.mark.parametrize("seed", range(5))
def test_one_step_finds_the_best_neighbour_of_an_additive_score(seed):
    """The score is curved, so that the gradient alone would not."""
    space, gains = small_space(), np.random.default_rng(seed).normal(size=(4, 5))

    def score(subnets):
        return [gains[range(4), [*s.num_heads, *map(int, s.mlp_ratio)]].sum() for s in subnets]

    budget = Budget(params=FAMILY.count_params(space.center))
    every = [Subnet(32, 2, v[:2], v[2:]) for v in itertools.product(*list(space.axes.values())[2:])]
    best = max(score([s for s in every if FAMILY.count_params(s) <= budget.params]))
    found = explore(space, budget, lambda _: score, iterations=1, start=space.center)
    assert score([found.subnet]) == [best]
    assert found.subnet in found.space


def test_the_space_follows_the_subnet_up_to_its_limits():
    space, score = small_space(limits={"num_heads": 5}), linear(num_heads=1, mlp_ratio=-1)
    found = explore(space, Budget(), lambda _: score, iterations=9, start=space.center)
    assert (found.subnet.num_heads[0], found.subnet.mlp_ratio[0]) == (5, 1)
    assert found.space.axes["num_heads.0"] == (3, 4, 5)
    assert found.stop_reason == "no_ascent"
    assert found.iterations[0].gradient["num_heads.0"] == 1
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False)) == found.to_dict()


def test_an_axis_that_starts_at_its_floor_can_leave_it():
    space = small_space().replaced({"num_heads.0": [1, 2]})

    def rule_out(other):
        return "too many" if other.values["num_heads"][-1] > 6 else None

    options = {"iterations": 9, "start": space.center, "rule_out": rule_out}
    found = explore(space, Budget(), lambda _: linear(num_heads=1), **options)
    assert (found.subnet.num_heads, found.space.axes["num_heads.0"]) == ((6, 3), (4, 5, 6))


def test_a_move_that_only_promises_is_not_taken():
    """Each change gains alone, but no two go together."""
    space = small_space()

    def score(subnets):
        grown = [sum(heads > 3 for heads in subnet.num_heads) for subnet in subnets]
        return [-1 if n > 1 else n for n in grown]

    found = explore(space, Budget(), lambda _: score, start=space.center)
    assert (found.stop_reason, found.subnet, found.space) == ("no_gain", space.center, space)


def test_it_stays_until_every_image_has_been_measured(model):
    space = model.around_guess()
    budget = Budget(params=model.family.count_params(space.smallest))
    found = explore(space, budget, lambda _: model, iterations=9, start=space.smallest, images=50)
    assert [each.stop_reason for each in found.iterations] == [None, None, "no_ascent"]
    assert found.iterations[0].reason.startswith("Stayed") and found.subnet == space.smallest


def test_a_start_needs_a_list_for_each_block():
    with pytest.raises(S4Error, match="give num_heads a list of choices for each block"):
        explore(plain_space(), Budget(), pytest.fail, start=plain_space().center)


@pytest.fixture(scope="module")
def model():
    return Shrunk(seed=0, blocks=6, images=128)


def test_s4_closes_most_of_the_gap_to_the_ideal_with_little_work(model):
    model.work, space = 0, model.around_guess()
    found = explore(space, model.budget, lambda _: model, start=model.guess, images=32)
    assert found.subnet_images == model.work <= 3 * (25 * 32 + 4 * 128)
    assert model.gap_closed(found.subnet) > 0.6
    assert model.family.count_params(found.subnet) <= model.budget.params
    scores = model([*(each.subnet for each in found.iterations), found.subnet])
    assert (np.diff(scores) >= 0).all()
    assert "up in" in found.iterations[0].reason


@pytest.mark.parametrize("method", ["s4", "s3", "s3-backtrack"])
def test_random_samples_move_a_space_of_many_axes_too(model, method):
    space, model.work = model.around_guess(), 0
    budget = Budget(params=model.family.count_params(space.center))
    options = {"iterations": 1, "samples": 2, "images": 16, "survey": 0}
    found = explore(space, budget, lambda _: model, method, **options)
    assert 0 < found.subnet_images == model.work <= 2 * 36 * 16
    assert model.expected(found.reached.center) < model.expected(space.center)
    assert found.reached.is_legal(budget) == (method == "s4")


def test_trades_stay_at_the_budget_and_near_their_parent(model):
    space, score = model.around_guess(), Recorder(model)
    evolve(space, model.budget, score, 1, 30, method="trades", start=model.guess)
    guess, *children = score.calls[0]
    sizes = model.family.count_params(children) / model.budget.params
    genes = np.array([[*s.num_heads, *s.mlp_ratio] for s in children])
    changes = (genes != [*guess.num_heads, *guess.mlp_ratio]).sum(axis=1)
    assert guess == model.guess and 0.97 < sizes.min() <= sizes.max() <= 1
    assert np.median(changes) <= 3


def test_racing_a_divergence_saves_work_and_still_gains(model):
    model.work, options = 0, {"parents": 2, "method": "trades", "start": model.guess}
    result = evolve(model.around_guess(), model.budget, model, 4, 12, **options)
    assert result.subnet_images == model.work < 0.7 * 48 * 128
    assert model.gap_closed(result.best) > 0.2

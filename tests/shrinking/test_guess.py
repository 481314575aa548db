import json

import numpy as np
import pytest

import s4ext
from s4ext.shrinking.guess import guess, loss_curves
from tests.refitting.models import divergence, original, pictures, refitted


def small_space(widths):
    family = s4ext.ViT(image_size=8, patch_size=4, num_classes=3, head_dim=4, by_channels=True)
    choices = {"num_heads": [[0, 1, 2]] * 2, "mlp_channels": [[0, 4, 8, 12, 16, 20, 24]] * 2}
    return s4ext.SearchSpace(family, embed_dim=widths, depth=2, **choices)


def falling_curves(space, seed):
    rng = np.random.default_rng(seed)
    axes = {axis: own for axis, own in space.axes.items() if "." in axis}
    return {a: [*np.cumsum(rng.random(len(own) - 1))[::-1], 0] for a, own in axes.items()}


def summed(space, curves, subnet):
    total = 0
    for axis, curve in curves.items():
        name, block = axis.split(".")
        total += curve[space.axes[axis].index(getattr(subnet, name)[int(block)])]
    return total


def test_curves_recover_harms_that_follow_the_errors_above_a_floor():
    space = small_space([8])
    errors = falling_curves(space, seed=0)
    harms = {axis: [3**i * e for e in own] for i, (axis, own) in enumerate(errors.items())}
    curves = loss_curves(
        space, errors, lambda subnets: [-0.5 - summed(space, harms, s) for s in subnets]
    )
    assert json.loads(json.dumps(curves)) == curves
    for axis, harm in harms.items():
        assert curves[axis] == pytest.approx(harm)


def test_curves_never_rise_with_size_however_noisy_the_scores():
    space, rng = small_space([8]), np.random.default_rng(0)
    curves = loss_curves(space, falling_curves(space, 0), lambda subnets: rng.random(len(subnets)))
    for curve in curves.values():
        assert curve == sorted(curve, reverse=True) and curve[-2] > curve[-1] == 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("cost", ["params", "macs"])
def test_the_guess_is_the_best_subnet_when_harms_add_up(cost, seed):
    space = small_space([8, 12])
    curves, count = falling_curves(space, seed), getattr(space.family, f"count_{cost}")
    budget = s4ext.Budget(**{cost: int(0.45 * count([space.largest])[0])})

    def score(subnets):
        return [seed * each.embed_dim / 2 - summed(space, curves, each) for each in subnets]

    fitting = list(space.all_subnets(budget))
    assert guess(space, curves, budget, score) == fitting[np.argmax(score(fitting))]


@pytest.mark.parametrize("best", [1, 3, 4])
def test_the_guess_finds_the_best_size_of_key(best):
    space = small_space([8, 12]).extended(key_dim=[1, 2, 3, 4])
    budget = s4ext.Budget(params=int(0.8 * space.family.count_params(space.largest)))

    def score(subnets):
        return [-each.embed_dim - abs(each.key_dim - best) for each in subnets]

    found = guess(space, falling_curves(space, 0), budget, score)
    assert (found.embed_dim, found.key_dim) == (8, best)


def test_widths_that_cannot_fit_are_passed_over_until_none_is_left():
    space = small_space([8, 12])
    curves, least = falling_curves(space, 0), int(space.family.count_params([space.smallest])[0])
    found = guess(space, curves, s4ext.Budget(params=least), lambda subnets: [0] * len(subnets))
    assert found == space.smallest
    with pytest.raises(s4ext.BudgetError, match="fits"):
        guess(space, curves, s4ext.Budget(params=least - 1), lambda subnets: [0] * len(subnets))


@pytest.mark.parametrize("kind", ["plain", "backbone", "swin"])
def test_the_guess_beats_random_subnets_of_its_size(kind):
    model, (supernet, errors) = original(kind), refitted(kind)
    space, images = supernet.space, pictures(model, 32, seed=1)
    score = s4ext.Evaluator(supernet).scorer(images, "divergence", model(images).detach())
    most = int(0.7 * space.family.count_params([space.largest])[0])
    found = guess(space, loss_curves(space, errors, score), s4ext.Budget(params=most), score)
    assert space.family.count_params([found])[0] <= most
    others = space.sample(5, budget=s4ext.Budget(params=most, min_params=int(0.9 * most)))
    ours, *theirs = (divergence(supernet.extract(each), model) for each in (found, *others))
    assert ours < min(theirs)

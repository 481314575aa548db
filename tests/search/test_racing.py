import numpy as np
import pytest

from s4ext.search import evolve
from s4ext.search.racing import Race
from s4ext.search.scoring import Meter
from s4ext.space import Budget
from tests.search.scorers import SharedWeights, Thresholds
from tests.space.layouts import plain_space, size

SPACE = plain_space()
BUDGET = Budget(params=size(SPACE.family, SPACE.center) * 1.1)


@pytest.mark.parametrize(("churn", "most_work"), [(0.12, 0.4), (0.4, 0.65)])
def test_an_equal_winner_for_a_fraction_of_the_work(churn, most_work):
    """The last generation's subnets disagree on about 5% and 15% of the images."""
    losses, wrongly_dropped = [], 0
    for seed in range(3):
        scorer = SharedWeights(5000, seed, churn, merit=0.01)
        raced = evolve(SPACE, BUDGET, scorer, seed=seed)
        assert scorer.work < most_work * 1000 * 5000
        losses.append(evolve(SPACE, BUDGET, scorer, seed=seed, racing=False).score - raced.score)
        dropped = [subnet for generation in raced.generations for subnet in generation.dropped]
        tenth = sorted(candidate.score for candidate in raced.history)[-10]
        wrongly_dropped += np.sum(scorer(dropped) > tenth)
    assert np.mean(losses) < 0.002
    assert wrongly_dropped <= 3


@pytest.mark.parametrize("images", [1, 3, 127, 128, 300, 2001])
def test_no_image_runs_twice_and_only_full_scores_are_shown(images):
    scorer = SharedWeights(images, seed=0)
    result = evolve(SPACE, BUDGET, scorer, generations=5, population=30)
    seen = scorer.images_by_subnet()
    assert len(seen) == 150 and all(len(set(own)) == len(own) for own in seen.values())
    assert {c.subnet: c.score for c in result.history} == {
        subnet: scorer.marks(subnet).mean() for subnet, own in seen.items() if len(own) == images
    }
    dropped = {subnet for generation in result.generations for subnet in generation.dropped}
    assert dropped == {subnet for subnet, own in seen.items() if len(own) < images}
    assert bool(dropped) == (images >= 128)
    assert sum(generation.subnet_images for generation in result.generations) == scorer.work
    assert result == evolve(SPACE, BUDGET, scorer, generations=5, population=30)


def test_switched_off_or_in_a_small_space_all_get_every_image():
    for space, racing in ((SPACE, False), (plain_space(per_block=False), True)):
        scorer = SharedWeights(1000, seed=0)
        result = evolve(space, BUDGET, scorer, generations=3, racing=racing)
        assert scorer.work == 1000 * len(result.history) == 1000 * len(scorer.images_by_subnet())


def one_size(subnets):
    return np.ones((len(subnets), 1), dtype=np.int64)


def race_after_a_level_field(accuracies):
    """Ten places are held at an accuracy near 0.6 when these candidates arrive."""
    subnets = SPACE.all_subnets(BUDGET)[: 10 + len(accuracies)]
    truth = dict(zip(subnets, [0.6] * 10 + accuracies, strict=True))
    scorer = Thresholds(truth.get, 4096, seed=0)
    race = Race(Meter(scorer), 10, np.random.default_rng(0))
    race.run(subnets[:10], one_size(subnets[:10]))
    scores, seen = race.run(subnets[10:], one_size(accuracies)), scorer.images_by_subnet()
    return scores, [len(seen[subnet]) for subnet in subnets[10:]]


def test_those_clearly_behind_stop_after_the_first_slice():
    scores, images = race_after_a_level_field([0.2] * 20)
    assert np.isnan(scores).all() and set(images) == {256}


def test_those_clearly_ahead_all_finish():
    scores, images = race_after_a_level_field([0.2] * 12 + [0.9] * 8)
    assert images == [256] * 12 + [4096] * 8
    assert scores[12:] == pytest.approx([0.9] * 8, abs=0.02)


def test_a_crowd_of_equals_loses_none_of_its_best():
    """No quota cuts the field: only evidence does."""
    subnets = SPACE.all_subnets(BUDGET)[:60]
    scorer = Thresholds(lambda subnet: 0.6, 4096, seed=0)
    scores = Race(Meter(scorer), 10, np.random.default_rng(0)).run(subnets, one_size(subnets))
    best = np.argsort(-scorer(subnets))[:5]
    assert scores[best].tolist() == scorer(subnets[best]).tolist()
    assert np.isnan(scores).any()


@pytest.mark.parametrize(("parents", "population"), [(1, 1), (1, 8), (2, 8), (30, 40)])
def test_any_number_of_places_is_filled(parents, population):
    scorer = SharedWeights(1024, seed=0)
    result = evolve(SPACE, BUDGET, scorer, 3, population, parents=parents)
    assert len(result.generations[0].scored) >= parents
    assert result.score == scorer([result.best])[0]

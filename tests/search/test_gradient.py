from collections import Counter
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from s4ext.errors import S4Error
from s4ext.search import accuracy_gradient
from tests.search.scorers import Recorder, Thresholds, linear, value
from tests.space.layouts import plain_space, staged_space


@pytest.mark.parametrize("estimator", ["default", "paper"])
@pytest.mark.parametrize("per_block", [True, False])
def test_a_linear_score_gives_its_slope_times_the_step(estimator, per_block):
    space = plain_space(embed_dim=[32, 40, 64, 72], steps={"depth": 2}, per_block=per_block)
    score = linear(embed_dim=0.01, depth=-0.3, num_heads=0.2, mlp_ratio=1)
    gradient = accuracy_gradient(space, score, estimator=estimator)
    expected = {"embed_dim": 0.08, "depth": -0.6, "num_heads": 0.2, "mlp_ratio": 0.5}
    assert gradient.gain == pytest.approx(expected)
    assert max(gradient.standard_error.values()) < 1e-7


def test_uneven_choices_give_the_mean_slope_over_pairs():
    widths = [8, 12, 24, 26]
    space = staged_space(embed_dim=widths, depth=[2, 3], mlp_ratio=2)
    gradient = accuracy_gradient(space, lambda subnets: [s.embed_dim**2 for s in subnets])
    slope = fmean(a + b for a, b in combinations(widths, 2))
    assert gradient.gain == {"embed_dim": pytest.approx(2 * slope), "depth": 0, "mlp_ratio": 0}


def test_a_deeper_variant_keeps_the_shallower_ones_blocks():
    def outer_blocks(subnets):
        return [s.mlp_ratio[0] + 10 * s.mlp_ratio[1] + 100 * s.mlp_ratio[-1] for s in subnets]

    gradient = accuracy_gradient(staged_space(), outer_blocks)
    assert (gradient.gain["depth"], gradient.standard_error["depth"]) == (0, 0)


def test_a_variant_of_no_weight_does_not_run_and_none_runs_twice():
    score = Recorder(linear(depth=1))
    accuracy_gradient(plain_space(embed_dim=32, num_heads=2, mlp_ratio=2), score)
    assert [[subnet.depth for subnet in call] for call in score.calls] == [[3, 5]]


def test_a_space_of_one_subnet_is_flat():
    space = plain_space(embed_dim=32, depth=2, num_heads=2, mlp_ratio=2)
    scorer = Thresholds(lambda subnet: 0.5, 200, seed=0)
    assert set(accuracy_gradient(space, scorer).gain.values()) == {0}
    assert not scorer.calls


def accuracy(subnet):
    """Curved in depth, and with a gain from width that depends on the first block."""
    width = (subnet.embed_dim - 48) / 16 * (0.03 + 0.03 * (subnet.num_heads[0] - 3))
    depth = 0.02 * (subnet.depth - 4) - 0.01 * (subnet.depth - 4) ** 2
    return 0.6 + width + depth - 0.01 * (value(subnet, "mlp_ratio") - 2.5) / 0.5


TRUE_GAIN = np.array([0.03, 0.02, 0, -0.01])


def test_slices_cover_every_image_once_for_a_tenth_of_the_work():
    ours, papers = (Thresholds(accuracy, 1003, seed=0) for _ in range(2))
    accuracy_gradient(plain_space(), ours)
    accuracy_gradient(plain_space(), papers, estimator="paper")
    assert Counter(i for _, indices in ours.calls for i in indices) == Counter(range(1003))
    assert all(abs(indices.mean() - 501) < 120 for _, indices in ours.calls)
    assert [len(indices) for _, indices in papers.calls] == [1003]
    assert ours.work < 0.11 * papers.work


@pytest.mark.parametrize(
    ("estimator", "samples", "images", "own"),
    [("default", 50, 1000, 0.01), ("default", 40, 300, 0.5), ("paper", 30, 1000, 0.1)],
)
def test_unbiased_and_the_interval_covers_95_percent(estimator, samples, images, own):
    """Each trial draws new subnets and a new validation set."""
    trials, space = 250, plain_space()
    gradients = [
        accuracy_gradient(space, Thresholds(accuracy, images, seed, own), samples, seed, estimator)
        for seed in range(trials)
    ]
    misses = np.array([list(g.gain.values()) for g in gradients]) - TRUE_GAIN
    errors = np.array([list(g.standard_error.values()) for g in gradients])
    assert np.all(np.abs(misses.mean(axis=0)) < 3.5 * misses.std(axis=0) / np.sqrt(trials))
    covered = np.abs(misses) <= 1.96 * errors
    assert 0.925 < covered.mean() < 0.975
    assert covered.mean(axis=0).min() > 0.9
    assert np.sqrt((errors**2).mean(axis=0)) == pytest.approx(misses.std(axis=0), rel=0.15)


@pytest.mark.parametrize("images", [1, 2, 5, 40])
@pytest.mark.parametrize("samples", [2, 25])
def test_a_few_images_and_samples_are_enough(images, samples):
    scorer = Thresholds(lambda subnet: subnet.depth > 3, images, seed=0)
    gradient = accuracy_gradient(plain_space(), scorer, samples)
    assert gradient.gain == {"embed_dim": 0, "depth": 0.5, "num_heads": 0, "mlp_ratio": 0}
    assert max(gradient.standard_error.values()) < 1e-7


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda subnets: [0.5], r"one number for each of \d+ subnets.* shape \(1,\)"),
        (lambda subnets: 0.5, r"shape \(\)"),
        (lambda subnets: [float("nan")] * len(subnets), r"score of Subnet\(.* is nan"),
        (lambda subnets: ["good"] * len(subnets), "must return numbers, not .*good"),
        (None, "score must be a function"),
    ],
)
def test_a_wrong_score_is_refused_by_name(score, message):
    with pytest.raises(S4Error, match=message):
        accuracy_gradient(plain_space(), score)


def test_answers_of_the_wrong_shape_are_refused():
    class Transposed(Thresholds):
        def correct(self, subnets, indices):
            return super().correct(subnets, indices).T

    with pytest.raises(S4Error, match=r"correct\(\) must return bool of shape"):
        accuracy_gradient(plain_space(), Transposed(accuracy, 50, seed=0))

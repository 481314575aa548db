"""Each warning on simulated runs whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest

import s4ext
from s4ext.config.schema import ExploreConfig
from s4ext.pipeline.warnings import at_chance, beats_chance, noisy_direction
from tests.search.scorers import Thresholds, linear, value

SPACE = s4ext.SearchSpace(
    s4ext.ViT(image_size=8, patch_size=4, num_classes=10, head_dim=8),
    embed_dim=[16, 24, 32],
    depth=[2, 3, 4],
    num_heads=[2, 3, 4],
    mlp_ratio=[2, 3, 4],
)


def found(correct, images):
    return s4ext.ClassAccuracy(np.array([correct]), np.array(images))


def drawn(accuracy, classes, images, best_of=1):
    """Networks with this true accuracy in every class."""
    counts = np.bincount(np.arange(images) % classes, minlength=classes)
    rng = np.random.default_rng(0)
    for _ in range(200):
        hits = rng.binomial(counts[counts > 0], accuracy, (best_of, np.count_nonzero(counts)))
        yield found(hits[hits.sum(axis=1).argmax()], counts[counts > 0])


def share_warned_of(*arguments, **options):
    return np.mean([at_chance(each) is not None for each in drawn(*arguments, **options)])


@pytest.mark.parametrize(("classes", "images"), [(2, 40), (10, 200), (10, 5000), (100, 200)])
def test_guessing_is_warned_of(classes, images):
    assert share_warned_of(1 / classes, classes, images) > 0.99
    assert share_warned_of(1 / classes, classes, images, best_of=300) > 0.9
    assert np.mean(list(map(beats_chance, drawn(1 / classes, classes, images)))) < 0.03


@pytest.mark.parametrize(
    ("classes", "images", "accuracy"),
    [(2, 200, 0.75), (10, 200, 0.3), (10, 5000, 0.14), (1000, 5000, 0.01)],
)
def test_modest_learning_is_not_warned_of(classes, images, accuracy):
    assert share_warned_of(accuracy, classes, images) < 0.01
    assert all(map(beats_chance, drawn(accuracy, classes, images)))


def test_chance_is_guessing_the_commonest_class():
    images = [60, 40, 900]
    message = at_chance(found([3, 2, 900], images))
    assert "90.5% on 1,000 validation images" in message and "90.0%" in message
    assert not beats_chance(found([3, 2, 900], images))
    assert at_chance(found([40, 30, 900], images)) is None
    # Less accurate than guessing, but it knows the rare classes.
    assert beats_chance(found([50, 30, 700], images))
    assert at_chance(found([0, 0, 0], images)) and not beats_chance(found([9, 0], [9, 0]))
    assert beats_chance(found([3, 2], [3, 3])) and not beats_chance(found([2, 2], [3, 3]))


def warning(score, seed=0, space=SPACE, **settings):
    config = ExploreConfig(iterations=1, samples=30, survey=0, **settings)
    done = s4ext.explore(space, s4ext.Budget(), lambda _: score, seed=seed, **config.arguments())
    return done.iterations[0], noisy_direction(done.iterations[0], config)


def deeper_is_better(subnet):
    return 0.3 + 0.1 * value(subnet, "depth")


def all_but_width_help(subnet):
    gains = sum(value(subnet, name) for name in ("depth", "num_heads", "mlp_ratio"))
    return 0.4 + 0.03 * gains - 0.004 * subnet.embed_dim


@pytest.mark.parametrize(
    ("method", "accuracy", "least", "most"),
    [
        ("s4", lambda _: 0.5, 9, 10),
        ("s4", deeper_is_better, 0, 0),
        ("s4", all_but_width_help, 0, 0),
        ("s3", lambda _: 0.5, 9, 10),
        # S3 also moves the three flat dimensions, whichever way their noise points.
        ("s3", deeper_is_better, 9, 10),
        ("s3", all_but_width_help, 0, 0),
    ],
)
def test_noise_is_warned_of_and_a_clear_slope_is_not(method, accuracy, least, most):
    messages = [
        warning(Thresholds(accuracy, 1000, seed), seed, method=method)[1] for seed in range(10)
    ]
    assert least <= len(list(filter(None, messages))) <= most


def test_each_sign_of_noise_is_named_with_the_fix():
    clear, message = warning(linear(depth=0.01))
    assert message is None and clear.direction == (0, 1, 0, 0)
    config = ExploreConfig(samples=30)

    def with_errors(error):
        errors = dict.fromkeys(SPACE.dimensions, error)
        return noisy_direction(replace(clear, confidence=0.3, standard_error=errors), config)

    assert with_errors(0.001) is None
    assert "only 30% of bootstrap draws" in with_errors(0.003)
    assert "explore.samples from 30" in with_errors(0.003)
    assert "within 2 standard errors" in with_errors(0.006)
    assert "no choice changes the score" in warning(linear(depth=0))[1]


def test_a_stop_that_no_noise_could_change_is_not_warned_of():
    fixed = s4ext.SearchSpace(SPACE.family, embed_dim=16, depth=2, num_heads=2, mlp_ratio=2)
    assert warning(linear(depth=0), space=fixed)[1] is None
    flat, message = warning(Thresholds(lambda _: 0.5, 1000, 0), method="s3", threshold=0.05)
    assert (flat.stop_reason, message) == ("below_threshold", None)

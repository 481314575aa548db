"""The accuracy gradient: how much a score gains for one step along each axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from s4ext.errors import S4Error
from s4ext.search import scoring
from s4ext.search.scoring import Meter, Score
from s4ext.search.uncertainty import Floats, Margins, estimate
from s4ext.space import SearchSpace, Subnets
from s4ext.space.encoding import Genes
from s4ext.space.values import Number, checked_integer, checked_seed, exact

ESTIMATORS = ("default", "paper")
MAX_SAMPLES = 100_000

# While about ten drawn subnets see each image, the validation set's own noise outweighs what
# slicing adds. A slice of a few images would save nothing: a call has a cost of its own.
_MAX_SLICES = 10
_MIN_SUBNETS_A_SLICE = 10
_MIN_IMAGES_A_SLICE = 16


@dataclass(frozen=True)
class Gradient:
    """The score gained per step along each axis of a space. A fixed axis has 0."""

    gain: dict[str, float]
    standard_error: dict[str, float]
    """Covers the draw of subnets and, for an `ImageScorer`, that of the validation images."""
    _bootstrap: Floats = field(repr=False, compare=False)
    """[draws, axes]"""

    @classmethod
    def of(cls, space: SearchSpace, gain: Floats, error: Floats, bootstrap: Floats) -> Gradient:
        gains, errors = (dict(zip(space.axes, own.tolist(), strict=True)) for own in (gain, error))
        return cls(gains, errors, bootstrap)

    def to_dict(self) -> dict[str, Any]:
        return {"gradient": dict(self.gain), "standard_error": dict(self.standard_error)}


def accuracy_gradient(
    space: SearchSpace,
    score: Score,
    samples: int = 100,
    seed: int = 0,
    estimator: str = "default",
) -> Gradient:
    """Draw subnets, vary one axis at a time, and average the slopes of the score.

    Args:
        space: where the subnets are drawn.
        score: a function from subnets to numbers, or an evaluator's scorer.
        samples: how many subnets to draw.
        seed: decides the subnets, and their images.
        estimator: "default" runs only the variants that carry weight, and gives each drawn subnet
            one slice of the images. "paper" is line 8 of the paper's Algorithm 1, on all images.
            Both have the same expectation.
    """
    check_gradient_arguments(space, samples, estimator)
    meter, rng = Meter.of(score), np.random.default_rng(checked_seed(seed))
    drawn = space._encoding.random(samples, rng)
    weights = [_weights(space, k, drawn, estimator) for k in range(len(space.axes))]

    images = rng.permutation(meter.images)
    most = min(_MAX_SLICES, samples // _MIN_SUBNETS_A_SLICE, len(images) // _MIN_IMAGES_A_SLICE)
    count = 1 if estimator == "paper" else max(most, 1)
    tables = [
        _slopes(space, meter, drawn[n::count], [w[n::count] for w in weights], np.sort(part))
        for n, part in enumerate(np.array_split(images, count))
    ]
    return Gradient.of(space, *estimate(tables, rng))


def check_gradient_arguments(space: SearchSpace, samples: int, estimator: str) -> None:
    scoring.check_space(space)
    checked_integer("samples", samples, 2, MAX_SAMPLES)
    scoring.check_option("estimator", estimator, ESTIMATORS)
    for name, choices in space.axes.items():
        if estimator == "paper" and len(choices) == 2:
            raise S4Error(
                f"estimator='paper' leaves out one choice, so {name}={list(choices)} has no pair "
                "to compare: add a choice, or use the default estimator"
            )


def _weights(space: SearchSpace, k: int, drawn: Genes, estimator: str) -> Floats:
    """[drawn, choices]: the factor of each variant's score in its subnet's slope along `k`."""
    axis, choices = list(space.axes.items())[k]
    step = space.steps[axis]
    if estimator == "default" or len(choices) == 1:
        return np.tile(_slope_weights(choices, step), (len(drawn), 1))
    # A block's own choice is uniform too, so the first block's serves a per-block dimension.
    own = drawn[:, space._encoding.columns[k].start]
    without = {
        left: np.insert(_slope_weights(choices[:left] + choices[left + 1 :], step), left, 0)
        for left in set(own.tolist())
    }
    return np.stack([without[left] for left in own.tolist()])


def _slope_weights(choices: tuple[Number, ...], step: Number) -> Floats:
    """The mean slope over all pairs of choices, per step, as a linear form in their scores."""
    weights = [Fraction(0)] * len(choices)
    pairs = list(combinations(range(len(choices)), 2))
    for low, high in pairs:
        share = Fraction(exact(step), (exact(choices[high]) - exact(choices[low])) * len(pairs))
        weights[low] -= share
        weights[high] += share
    return np.array(weights, dtype=np.float64)


def _slopes(
    space: SearchSpace,
    meter: Meter,
    drawn: Genes,
    weights: Sequence[Floats],
    indices: NDArray[np.int64],
) -> Margins:
    """Scores all variants of these drawn subnets in one call, so that they can share work."""
    encoding = space._encoding
    variants = []
    for genes, own in zip(encoding.columns, weights, strict=True):
        subnet, choice = np.nonzero(own)
        variant = drawn[subnet]
        variant[:, genes.start : genes.stop] = choice[:, None]
        variants.append(encoding.canonical(variant))
    distinct, places = np.unique(np.concatenate(variants), axis=0, return_inverse=True)

    results: NDArray[Any] = np.zeros((0, 1))
    if len(distinct):
        results = meter.image_scores(Subnets(encoding, distinct), indices)
    image_weights = meter.weights[indices]

    margins = Margins(
        np.zeros((len(drawn), len(weights))),
        np.zeros((results.shape[1], len(weights))),
        np.zeros(len(weights)),
    )
    rows = np.split(places.ravel(), np.cumsum([len(variant) for variant in variants]))
    for k, own in enumerate(weights):
        if not own.any():
            continue
        subnet, choice = np.nonzero(own)
        starts = np.searchsorted(subnet, np.arange(len(drawn)))
        # The weights add up to 0. Taking off one variant's score keeps a flat score exactly flat.
        gains = np.subtract(results[rows[k]], results[rows[k][starts][subnet]], dtype=np.float64)
        slopes = np.add.reduceat(gains * own[subnet, choice][:, None], starts) * image_weights
        margins.by_subnet[:, k] = slopes.mean(axis=1)
        margins.by_image[:, k] = slopes.mean(axis=0)
        margins.mean_square[k] = np.square(slopes).mean()
    return margins

"""The move that climbs the steepest dimension first."""

import itertools

import numpy as np
import pytest

import s4ext
from tests.search.scorers import linear
from tests.search.test_explore import LOOSE, run

WIDE = s4ext.SearchSpace(
    s4ext.ViT(image_size=12, patch_size=4, head_dim=8, num_classes=10),
    embed_dim=[56, 64, 72],
    depth=[1, 2],
    num_heads=[2, 3, 4],
    mlp_ratio=[1, 1.5, 2],
)


def first_move(budget, gains, move):
    slopes = {
        name: gain / step for (name, step), gain in zip(WIDE.steps.items(), gains, strict=True)
    }
    return run(WIDE, budget, linear(**slopes), iterations=1, move=move).iterations[0]


def test_it_buys_the_costly_step_that_the_cosine_passes_over():
    budget, gains = s4ext.Budget("25k"), (0.2, 0.9, 0.5, 0.4)
    assert first_move(budget, gains, "cosine").direction == (-1, 0, 1, 1)
    steepest = first_move(budget, gains, "steepest")
    assert (steepest.direction, steepest.confidence) == ((-1, 1, -1, -1), 1)
    assert steepest.cosine == pytest.approx(-0.2 / 2 / np.linalg.norm(gains))


@pytest.mark.parametrize("seed", range(25))
def test_it_agrees_with_brute_force(seed):
    rng = np.random.default_rng(seed)
    gains, limit = rng.normal(0.5, size=4), int(rng.integers(24_000, 45_000))
    top, legal = np.abs(gains).argmax(), []
    for move in itertools.product((-1, 0, 1), (0, 1), (-1, 0, 1), (-1, 0, 1)):
        if any(move) and WIDE.family.count_params(WIDE.shifted(move).center) <= limit:
            legal.append(move)
    climbing = [move for move in legal if move[top] == np.sign(gains[top])]
    candidates = climbing or [move for move in legal if gains @ move > 0]
    expected = max(candidates, key=lambda move: gains @ move / np.linalg.norm(move), default=None)
    assert first_move(s4ext.Budget(limit), gains, "steepest").direction == expected


@pytest.mark.parametrize("gains", [(0.2, 0.9, -0.5, 0), (-1, 0.1, 0.8, 0.7), (0, 0, 0, 0)])
def test_with_room_to_move_it_is_the_papers_rule(gains):
    assert first_move(LOOSE, gains, "steepest") == first_move(LOOSE, gains, "cosine")


def test_an_unknown_rule_is_refused_before_any_training():
    with pytest.raises(s4ext.S4Error, match=r"cosine.*steepest"):
        s4ext.explore(WIDE, LOOSE, pytest.fail, move="greedy")

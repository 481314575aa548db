import numpy as np
import pytest
import torch

from s4ext.refitting.ordering import selection_order


def problem(inputs, seed):
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(inputs, inputs)) / np.arange(1, inputs + 1)
    return mixing @ mixing.T + 1e-3 * np.eye(inputs), rng.normal(size=(6, inputs))


def explained(covariance, weight, kept):
    """The variance of the output that a regression on these inputs accounts for."""
    cross = covariance[kept] @ weight.T
    return np.sum(cross * np.linalg.solve(covariance[np.ix_(kept, kept)], cross))


def greedy(covariance, weight, unit, count):
    units, order = np.arange(len(covariance)).reshape(-1, unit), []
    for _ in range(count):
        left = (each for each in range(len(units)) if each not in order)
        order.append(
            max(left, key=lambda u: explained(covariance, weight, units[[*order, u]].ravel()))
        )
    return order


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("units", "unit"), [(1, 1), (1, 4), (9, 1), (45, 1), (7, 5)])
def test_the_order_is_that_of_a_naive_greedy_selection(units, unit, seed):
    covariance, weight = problem(units * unit, seed)
    given = torch.tensor(covariance), torch.tensor(weight)
    assert selection_order(*given, unit).tolist() == greedy(covariance, weight, unit, units)
    assert np.array_equal(given[0], covariance) and np.array_equal(given[1], weight)


def test_with_many_channels_the_first_leave_little_more_than_greedy_ones():
    covariance, weight = problem(400, seed=0)
    order = selection_order(torch.tensor(covariance), torch.tensor(weight), 1).tolist()
    assert sorted(order) == list(range(400))
    total = explained(covariance, weight, order)
    ours, best = (
        total - explained(covariance, weight, kept)
        for kept in (order[:16], greedy(covariance, weight, 1, 16))
    )
    assert ours < 1.1 * best


@pytest.mark.parametrize("unit", [1, 4])
def test_a_layer_of_zeros_is_ordered_too(unit):
    order = selection_order(torch.eye(40).double(), torch.zeros(3, 40).double(), unit)
    assert sorted(order.tolist()) == list(range(40 // unit))

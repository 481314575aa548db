import pickle

import numpy as np
import pytest

from s4ext.errors import BudgetError
from s4ext.space import Budget, parse_size


@pytest.mark.parametrize(
    "size",
    [150_000, 1.5e5, np.int64(150_000), "150k", "0.15M", ".15 m", "1.5e5", "150_000", " 150K "],
)
def test_ways_to_write_a_size(size):
    assert parse_size(size) == 150_000
    assert Budget(params=size) == Budget(params=150_000)


def test_rounding_never_loosens_a_limit_or_loses_a_whole_number():
    assert parse_size(4.1 * 1e6) == parse_size("4.1M") == 4_100_000
    assert Budget(params=10.7, min_params=5.2) == Budget(params=10, min_params=6)


@pytest.mark.parametrize(
    "size",
    [0, -5, True, "", "30MB", "1,5M", "1e999999999", "1e30", np.inf, np.nan, 10**5000, [1]],
    ids=lambda size: type(size).__name__,
)
def test_wrong_sizes(size):
    with pytest.raises(BudgetError, match="macs must be"):
        Budget(macs=size)


def test_wrong_combinations():
    with pytest.raises(BudgetError, match="min_params=2,000 is above params=1,000"):
        Budget(params="1k", min_params="2k")
    with pytest.raises(BudgetError, match="not 'middle'"):
        Budget(params="1k", rule="middle")


def test_round_trips():
    assert Budget(params="150k").to_dict() == {"params": 150_000}
    budget = Budget("30 m", "4.5G", 1e6, "largest")
    copies = [Budget(**budget.to_dict()), pickle.loads(pickle.dumps(budget)), eval(repr(budget))]
    assert set(copies) == {budget}
    with pytest.raises(AttributeError):
        budget.params = 1

"""Drawing and counting subnets."""

import pytest

from s4ext import Budget
from s4ext.bench.workloads import SMALL

MILLION = 1_000_000


@pytest.mark.parametrize("budget", [None, Budget(params=22e6, macs=4.6e9)], ids=["free", "budget"])
def test_draw_and_count_a_million(benchmark, budget):
    def draw_and_count():
        return SMALL.family.count_params(SMALL.space.sample(MILLION, seed=0, budget=budget))

    benchmark.group = "enumerator"
    counts = benchmark.pedantic(draw_and_count, rounds=5)
    assert len(counts) == MILLION
    assert budget is None or counts.max() <= budget.params

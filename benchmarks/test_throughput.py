"""The rows of `s4ext bench` under pytest-benchmark. A row fails only if its sides disagree."""

from dataclasses import asdict

import pytest

from s4ext.bench import suite


@pytest.mark.parametrize(
    ("group", "name"), [(group, name) for group, names in suite.GROUPS.items() for name in names]
)
def test_throughput(benchmark, pytestconfig, setting, rows, group, name):
    if reason := suite.why_unavailable(name, setting):
        pytest.skip(reason)
    contest = suite.prepare(name, setting)
    benchmark.group = group
    rounds = pytestconfig.getoption("rounds")
    benchmark.pedantic(contest.time_ours, setup=contest.time_baseline, rounds=rounds)
    rows.append(contest.row(benchmark.stats.stats.data))
    benchmark.extra_info.update(asdict(rows[-1]), machine=suite.machine(setting))

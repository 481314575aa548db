import pytest

from s4ext import LatencyTable, first_within, measure, profile
from tests.latency.test_table import vit


@pytest.fixture
def search(machine):
    """Subnets that the table puts within 70%, the slowest first."""
    space = vit()
    table, family = profile(space), space.family
    limit = table.limit("70%", family, space.largest)
    times = {int(table.predict(family, subnet)): subnet for subnet in space.all_subnets()}
    ranked = [times[time] for time in sorted(times, reverse=True) if time <= 0.98 * limit]
    machine.exported.clear()
    return space, table, ranked, limit


def test_a_winner_within_the_limit_stays_and_has_both_times(search, machine):
    space, table, ranked, limit = search
    subnet, record = first_within(table, f"{limit}us", space.family, space.largest, ranked)
    assert machine.exported == [subnet] == ranked[:1]
    assert record["measured"] == round(machine.true(space.family, subnet))
    assert [record["measured"]] == measure(space.family, [subnet])
    assert record["predicted"] == table.predict(space.family, subnet)
    assert (record["met"], record["limit"], record["missed"]) == (True, limit, [])


def test_a_miss_gives_way_to_the_best_that_the_same_error_leaves_within(search, machine):
    space, table, ranked, limit = search
    machine.slowdown = lambda subnet: 1.3
    subnet, record = first_within(table, f"{limit}us", space.family, space.largest, ranked)
    within = [each for each in ranked if 1.3 * machine.true(space.family, each) <= limit]
    assert subnet in within[:2]
    assert record["met"]
    assert record["missed"][0]["subnet"] == ranked[0].to_dict()
    assert all(each["measured"] > limit for each in record["missed"])


def test_a_share_is_of_the_whole_model_as_it_runs_now(search, machine):
    space, table, ranked, limit = search
    machine.slowdown = lambda subnet: 2
    subnet, record = first_within(table, "70%", space.family, space.largest, ranked)
    assert (subnet, record["met"]) == (ranked[0], True)
    assert record["limit"] == pytest.approx(2 * limit, rel=0.02)


def test_if_all_miss_the_closest_is_given_and_marked(search, machine):
    space, table, ranked, limit = search
    machine.slowdown = lambda subnet: 10
    subnet, record = first_within(table, f"{limit}us", space.family, space.largest, ranked)
    assert (subnet, record["met"]) == (ranked[-1], False)


def test_another_machines_target_is_not_timed(search, machine):
    space, table, ranked, limit = search
    target = table.to_dict()["target"] | {"device": "cuda:99"}
    for change in ({"machine": "a phone"}, {"target": target}):
        other = LatencyTable(table.to_dict() | change)
        subnet, record = first_within(other, "70%", space.family, space.largest, ranked)
        assert (subnet, record["limit"]) == (ranked[0], limit)
        assert record["measured"] is record["met"] is None
    assert machine.exported == []

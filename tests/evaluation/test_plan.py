"""The prefix plan, run symbolically and compared with brute force."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import s4ext
from s4ext import _space
from s4ext.evaluation import plan as plan_module
from s4ext.evaluation.plan import StepTable
from tests.networks import small_supernet

GROUPS = np.array([0, 0, 0, 1, 1, -1], np.int32)


@st.composite
def step_lists(draw):
    """(steps, how many of the last ones are read at token 0 alone) for a few subnets."""
    lists = draw(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=4), max_size=25))
    return [(tuple(steps), draw(st.integers(0, len(steps)))) for steps in lists]


def make_plan(lists):
    steps = np.full((len(lists), 4), -1, np.int32)
    narrow = np.zeros(steps.shape, bool)
    for i, (row, tail) in enumerate(lists):
        steps[i, : len(row)] = row
        narrow[i, len(row) - tail : len(row)] = True
    return _space.plan_calls(steps, GROUPS, narrow)


@settings(max_examples=300)
@given(step_lists())
def test_the_plan_computes_each_prefix_once_and_every_subnet(lists):
    tasks, calls, written, leaves, slot_count = make_plan(lists)
    needs_all_tokens = {row[: i + 1] for row, tail in lists for i in range(len(row) - tail)}
    slots, computed, finished, most_alive = {0: ()}, [], {}, [1, 0]
    leaf, flat, one_token = 0, [], {0: False}
    for (task, source, frees_input, writer), row in zip(calls, written.tolist(), strict=True):
        (steps, narrow, is_last), outputs = tasks[task], [slot for slot in row if slot >= 0]
        assert slots[source] == (flat[writer] if writer >= 0 else ())
        prefixes = [(*slots[source], step) for step in steps]
        flat += prefixes + [None] * (len(row) - len(prefixes))
        assert steps == sorted(set(steps)) and is_last == (not outputs)
        assert len(steps) == 1 or set(GROUPS[steps]) in ({0}, {1})
        if outputs:
            assert not set(outputs) & set(slots)
            slots.update(zip(outputs, prefixes, strict=True))
            assert all(one_token.setdefault(slot, narrow) == narrow for slot in outputs)
            computed += prefixes
            continuing = [(row, tail) for row, tail in lists if len(row) > len(prefixes[0])]
            wanted = {row[: i + 1] for row, tail in continuing for i in range(len(row) - tail)}
            assert not (narrow and wanted & set(prefixes))
            assert narrow or prefixes[-1] in needs_all_tokens
        else:
            finished |= dict.fromkeys(np.flatnonzero(leaves == leaf), prefixes[0])
            leaf += 1
        alive = [one_token[slot] for slot in slots]
        most_alive = [max(most, alive.count(kind)) for kind, most in enumerate(most_alive)]
        if frees_input:
            del slots[source]
    assert finished == {i: row for i, (row, _) in enumerate(lists)}
    assert sorted(computed) == sorted({row[:i] for row, _ in lists for i in range(1, len(row))})
    assert slot_count == sum(most_alive)
    assert not slots or not lists


@pytest.mark.parametrize(
    "steps", [[[6]], [[-1]], [[0, -2]], [[0, -1, 0]], [[]], [[0] * 5000], [0], [[[0]]]]
)
def test_invalid_step_lists_are_refused(steps):
    steps = np.array(steps, np.int32)
    with pytest.raises(ValueError, match="step"):
        _space.plan_calls(steps, GROUPS, np.zeros(steps.shape, bool))


def planned_macs(supernet, subnets, share=True):
    return sum(plan.macs for plan in StepTable(supernet, subnets).plans(share))


def test_siblings_cost_as_much_as_the_largest():
    supernet = small_supernet(pool="mean")
    subnets = [s4ext.Subnet(54, 1, 3, ratio) for ratio in (1, 3.5)]
    one_more_head = 54 * 7
    assert planned_macs(supernet, subnets) == supernet.family.count_macs(subnets)[1] + one_more_head


def test_without_sharing_the_work_is_the_sum_of_the_subnets():
    supernet = small_supernet()
    subnets = supernet.space.sample(30, seed=0)
    assert planned_macs(supernet, subnets, share=False) == supernet.family.count_macs(subnets).sum()


def test_the_last_block_runs_for_the_class_token_alone():
    (plan,) = StepTable(small_supernet(), [s4ext.Subnet(24, 2, 1, 1)]).plans()
    assert [plan.tasks[task].first_token_only for task in plan.calls[:, 0]] == [0, 0, 0, 0, 1, 1, 0]


def test_many_subnets_split_into_plans_that_cover_them(monkeypatch):
    monkeypatch.setattr(plan_module, "_SUBNETS_PER_PLAN", 7)
    supernet = small_supernet()
    plans = list(StepTable(supernet, supernet.space.sample(30, seed=0)).plans())
    assert len(plans) == 5
    assert sorted(np.concatenate([plan.subnets for plan in plans])) == list(range(30))

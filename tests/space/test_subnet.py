import json
import pickle
from fractions import Fraction

import numpy as np
import pytest

from s4ext.errors import S4Error
from s4ext.space import Subnet, Subnets, count, steps_of
from tests.space.layouts import Plain, Staged, attention, mlp, plain_space, size, staged_space


def test_one_value_is_the_same_as_one_for_each_block():
    once, each = Subnet(64, 3, 4, 3.5), Subnet(64.0, np.int64(3), [4] * 3, [Fraction(7, 2)] * 3)
    assert once == each and hash(once) == hash(each)
    assert (once.num_heads, once.mlp_ratio) == ((4, 4, 4), (3.5, 3.5, 3.5))
    assert once != Subnet(64, 3, [4, 4, 3], 3.5)
    assert repr(each) == "Subnet(embed_dim=64, depth=3, num_heads=4, mlp_ratio=3.5)"


def test_one_value_covers_the_blocks_of_fixed_stages():
    once, each = Subnet(8, 2, mlp_ratio=3), Subnet(8, 2, mlp_ratio=[3] * 4)
    assert once == each and hash(once) == hash(each)
    assert steps_of(Staged(), once) == steps_of(Staged(), each)


def test_steps_take_their_blocks_values_in_running_order():
    steps = steps_of(Plain(), Subnet(8, 2, [1, 3], [2, 4]))
    assert steps[1:5] == (attention(0, 8, 1), mlp(0, 8, 5, 2), attention(1, 8, 3), mlp(1, 8, 5, 4))
    steps = steps_of(Staged(), Subnet(8, 1, mlp_ratio=[1, 2, 3]))
    assert steps[1::2] == (mlp(0, 8, 64, 1), mlp(2, 16, 9, 2), mlp(1, 32, 1, 3))


@pytest.mark.parametrize(
    ("ratio", "width", "hidden"),
    [(0.29, 100, 29), (np.float32(0.7), 10, 7), (8 / 3, 192, 512), (0.7 + 0.1, 10, 8)],
)
def test_a_float_means_the_fraction_that_was_written(ratio, width, hidden):
    step = steps_of(Plain(), Subnet(width, 1, 1, ratio))[2]
    assert step == mlp(0, width, 5, Fraction(hidden, width))


def test_round_trips():
    subnet = Subnet(64, 2, [2, 4], [2, Fraction(8, 3)])
    assert subnet.to_dict() == {
        "embed_dim": 64,
        "depth": 2,
        "num_heads": [2, 4],
        "mlp_ratio": [2, 8 / 3],
    }
    for each in (subnet, Subnet(8, 1, mlp_ratio=[1, 2, 3])):
        assert Subnet.from_dict(json.loads(json.dumps(each.to_dict()))) == each
        assert pickle.loads(pickle.dumps(each)) == each
        assert eval(repr(each)) == each
    with pytest.raises(AttributeError):
        subnet.depth = 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Subnet(0, 2, 2, 2), "embed_dim .* not 0"),
        (lambda: Subnet(64.5, 2, 2, 2), "whole number, not 64.5"),
        (lambda: Subnet(64, 10**9, 2, 2), "at most 256, not 1000000000"),
        (lambda: Subnet(64, True, 2, 2), "not True"),
        (lambda: Subnet(64, 2, "2", 2), "num_heads .* not '2'"),
        (lambda: Subnet(64, 2, 2, float("nan")), "not nan"),
        (lambda: Subnet(64, 2, 2, 1e-9), "not 1e-09"),
        (lambda: Subnet(64, 2, depth=2), "one value for each dimension"),
        (lambda: steps_of(Plain(), Subnet(64, 3, [2, 2], 2)), "2 values.* 3 blocks"),
        (lambda: steps_of(Plain(), Subnet(8, 1, heads=2)), "has embed_dim, depth, heads"),
        (lambda: steps_of(Plain(), Subnet(8, 2, [1, 1, 1], 2)), "3 values.* 2 blocks"),
        (lambda: steps_of(Plain(), Subnet(8, 2, mlp_ratio=2)), "has embed_dim, depth, num_heads"),
        (lambda: steps_of(Staged(), Subnet(8, 2, mlp_ratio=[1, 2])), "2 values.* 4 blocks"),
        (lambda: steps_of(Staged(), Subnet(7, 2, mlp_ratio=2)), "even, not 7"),
        (lambda: count(Plain(), [3], "params"), "not 3"),
        (lambda: count(Plain(), [], "flops"), "no cost 'flops'"),
        (lambda: count(Staged(), plain_space().sample(1), "params"), "num_heads"),
    ],
)
def test_wrong_input_is_named(make, message):
    with pytest.raises(S4Error, match=message):
        make()


@pytest.mark.parametrize("space", [plain_space(), staged_space()])
def test_subnets_behave_as_a_sequence(space):
    subnets = space.sample(12)
    listed = list(subnets)
    assert len(subnets) == 12 and subnets[-1] == listed[11] and subnets[np.int64(3)] == listed[3]
    mask = np.arange(12) % 5 == 0
    for index in (slice(None, None, 5), [0, 5, 10], np.array([0, 5, -2]), mask):
        assert isinstance(subnets[index], Subnets) and list(subnets[index]) == listed[::5]
        sizes = count(space.family, subnets[index], "params")
        assert sizes.tolist() == [size(space.family, subnet) for subnet in listed[::5]]
    with pytest.raises(IndexError):
        subnets[12]
    copy = pickle.loads(pickle.dumps(subnets))
    assert copy == subnets and hash(copy) == hash(subnets)
    assert repr(subnets).endswith("and 10 more])")


def test_counts_of_one_subnet_and_of_none():
    space = plain_space()
    one = count(space.family, space.center, "macs")
    assert isinstance(one, np.int64) and one == size(space.family, space.center, "macs")
    for nothing in ([], space.sample(0)):
        sizes = count(space.family, nothing, "params")
        assert sizes.shape == (0,) and sizes.dtype == np.int64

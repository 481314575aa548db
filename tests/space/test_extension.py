"""Wrong input to the extension raises; it never crashes or returns a number."""

import math

import numpy as np
import pytest

from s4ext import _space


def make_shape(fixed=(1,), slots=([[1], [2]],)):
    return _space.shape(np.array(fixed, np.int64), [np.array(slot, np.int64) for slot in slots])


def make_table(**changes):
    arguments = {"choices": [1, 2], "network_genes": 1, "shapes": [make_shape()]}
    return _space.size_table(**{**arguments, "slot_genes": [[1]], **changes})


@pytest.mark.parametrize(
    "call",
    [
        lambda: make_shape(fixed=[-1]),
        lambda: make_shape(fixed=[1] * 5, slots=[]),
        lambda: make_shape(slots=[[1, 2]]),
        lambda: make_shape(slots=[[[1, 2]]]),
        lambda: make_shape(slots=[np.zeros((0, 1))]),
        lambda: make_shape(slots=[[[1]] * 256]),
        lambda: make_shape().share([(5, 4)]),
        lambda: make_shape().share([(0, 4)] * 5),
        lambda: make_shape().cheapest([], [], 1),
        lambda: make_shape().cheapest([[0]], [], 1),
        lambda: make_shape().cheapest([[0, math.nan]], [], 1),
        lambda: make_shape().cheapest([[0, -math.inf]], [], 1),
        lambda: make_shape().cheapest([[0, 1]], [], 0),
        lambda: make_table(choices=[]),
        lambda: make_table(choices=[1, 3]),
        lambda: make_table(choices=[2, 2]),
        lambda: make_table(network_genes=3),
        lambda: make_table(shapes=[None]),
        lambda: make_table(slot_genes=[[]]),
        lambda: make_table(slot_genes=[[0]]),
        lambda: make_table(slot_genes=[[2]]),
        lambda: make_table().count(np.array([[0, 2]], dtype=np.uint8), 0),
        lambda: make_table().count(np.array([[0, 0]] * 300 + [[1, 0]], dtype=np.uint8), 0),
        lambda: make_table().count(np.zeros((1, 3), dtype=np.uint8), 0),
        lambda: make_table().count(np.zeros(2, dtype=np.uint8), 0),
        lambda: make_table().count(np.zeros((1, 2), dtype=np.uint8), 4),
        lambda: make_table().within([(-1, 5)]),
        lambda: make_table().within([(0, 1)]).sample(1, 0),
        lambda: make_table().within([]).sample(-1, 0),
        lambda: make_table().within([]).sample(2**62, 0),
        lambda: make_table().within([]).first(2**62),
    ],
)
def test_a_malformed_call(call):
    assert make_table().within([(0, 2)]).first(5).tolist() == [[0, 0]]
    with pytest.raises(ValueError):
        call()


def test_sizes_that_overflow_only_when_added():
    with pytest.raises(OverflowError):
        make_shape(fixed=[_space.MAX_SIZE])


def test_objects_that_were_never_built():
    with pytest.raises(RuntimeError):
        _space.Shape.__new__(_space.Shape).share([])
    with pytest.raises(RuntimeError):
        _space.SizeTable.__new__(_space.SizeTable).within([])
    with pytest.raises(RuntimeError):
        _space.FittingSubnets.__new__(_space.FittingSubnets).sample(1, 0)

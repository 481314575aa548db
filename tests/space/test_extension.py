"""Wrong input to the extension raises; it never crashes or returns a number."""

import numpy as np
import pytest

from s4ext import _space

NO_LIMITS = (0, _space.MAX_SIZE, _space.MAX_SIZE)


def make_table(**changes):
    arguments = {
        "choices": [1, 1, 2],
        "used": np.ones((1, 3), dtype=bool),
        "fixed": np.ones((1, 1, 3), dtype=np.int64),
        "options": np.ones((1, 1, 3, 2, 3), dtype=np.int64),
    }
    return _space.size_table(**{**arguments, **changes})


@pytest.mark.parametrize(
    "changes",
    [
        {"choices": []},
        {"choices": [1, 1]},
        {"choices": [1, 1, 0]},
        {"choices": [1, 1, 256]},
        {"choices": [2, 1, 2]},
        {"used": np.ones(3, dtype=bool)},
        {"used": np.zeros((1, 3), dtype=bool)},
        {"fixed": np.full((1, 1, 3), -1)},
        {"options": np.ones((1, 1, 3, 1, 3), dtype=np.int64)},
    ],
)
def test_a_malformed_table(changes):
    with pytest.raises(ValueError):
        make_table(**changes)


def test_sizes_that_overflow_only_when_added():
    with pytest.raises(OverflowError):
        make_table(fixed=np.full((1, 1, 3), _space.MAX_SIZE))


@pytest.mark.parametrize(
    "call",
    [
        lambda table: table.count(np.array([[0, 0, 2]], dtype=np.uint8), 0),
        lambda table: table.count(np.array([[0, 0, 0]] * 300 + [[1, 0, 0]], dtype=np.uint8), 0),
        lambda table: table.count(np.zeros((1, 2), dtype=np.uint8), 0),
        lambda table: table.count(np.zeros(3, dtype=np.uint8), 0),
        lambda table: table.count(np.zeros((1, 3), dtype=np.uint8), 3),
        lambda table: table.within((-1, 5, 5)),
        lambda table: table.within((0, 1, 1)).sample(1, 0),
        lambda table: table.within(NO_LIMITS).sample(-1, 0),
        lambda table: table.within(NO_LIMITS).sample(2**62, 0),
        lambda table: table.within(NO_LIMITS).first(2**62),
        lambda table: _space.legal_spaces([table], 3, NO_LIMITS),
        lambda table: _space.legal_spaces([None], 0, NO_LIMITS),
    ],
)
def test_a_malformed_call(call):
    table = make_table()
    with pytest.raises(ValueError):
        call(table)


def test_objects_that_were_never_built():
    with pytest.raises(RuntimeError):
        _space.SizeTable.__new__(_space.SizeTable).within(NO_LIMITS)
    with pytest.raises(RuntimeError):
        _space.FittingSubnets.__new__(_space.FittingSubnets).sample(1, 0)

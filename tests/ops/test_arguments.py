"""No argument can crash an operator: each wrong one, in each place, is refused or harmless."""

import pytest
import torch

from s4ext.errors import BackendError
from s4ext.ops import library

OPS = torch.ops.s4ext


def ones(*shape):
    return torch.ones(shape)


def valid_arguments(name):
    """`name` is an operator's, then perhaps a colon and the form in which it is called."""
    norm, layer = [ones(8), ones(8), 1e-5], lambda *shape: [ones(*shape), ones(shape[0])]
    last, no_norm = lambda *shape: [[each] for each in layer(*shape)], [None, None, 0.0]
    tables = [ones(2, 30, 4), ones(2, 30, 4), 2]
    return {
        "linear_out": [ones(6, 8), *norm, *layer(5, 8), True, ones(3, 5), ones(6, 5)],
        "norm_out": [ones(2, 3, 8), *norm, ones(2, 3), ones(2, 8)],
        "mlp_out": [
            ones(6, 8),
            *norm,
            *layer(9, 8),
            1,
            False,
            *last(8, 9),
            [9],
            True,
            [ones(6, 8)],
        ],
        "attention_out": [
            *[ones(2, 5, 8), *norm, *layer(24, 8), *last(8, 8), [2], 4, *norm, *norm, *tables],
            *[None, 0, 5, True, None, False, 4, [ones(2, 5, 8)]],
        ],
        "attention_out:windows": [
            *[ones(2, 9, 8), *norm, *layer(24, 8), *last(8, 8), [2], 4, *no_norm, *no_norm],
            *[None, None, 0, ones(2, 4, 4), 1, 9, True, None, False, 4, [ones(2, 9, 8)]],
        ],
        "attention_out:merged": [
            *[ones(2, 5, 8), *norm, *layer(24, 8), *last(8, 8), [2], 4, *no_norm, *no_norm],
            *[None, None, 0, None, 0, 5, True, ones(2, 5), True, 3],
            [ones(2, 5, 8), ones(2, 5, 3)],
        ],
        "merge_out": [ones(2, 6, 8), ones(2, 6, 4), ones(2, 6), 1, 2, ones(2, 4), ones(2, 4, 8)],
        "attend_out": [ones(2, 5, 8), ones(2, 3, 8), ones(2, 3, 8), 4, ones(2, 3), ones(2, 5, 8)],
        "depthwise_out": [ones(2, 4, 8), ones(9, 8), ones(8), ones(2, 4, 8), True, ones(2, 4, 8)],
        "elementwise_out": [ones(6, 8), ones(8), 1, ones(6, 8)],
        "pack": [ones(5, 8)],
    }[name]


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def off_boundary(tensor):
    memory = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


def never_valid(value):
    """Replacements that every place must refuse."""
    if isinstance(value, torch.Tensor):
        wrong = [value.double(), value.int(), value.sum(), value[None, None, None], value[..., :0]]
        return [*wrong, freed(value), off_boundary(value), value.to_sparse()]
    if isinstance(value, list):
        return [[], value * 2, *([each] for each in never_valid(value[0]))]
    if isinstance(value, float):
        return [-1.0, float("nan")]
    if value is None:
        return [ones(1), ones(2, 4, 4), ones(2, 30, 4)]
    if isinstance(value, bool):
        return []
    # A size may not be 0, but a shift may: those here are 0 or 1, and sizes are larger.
    return [-1, 1 << 20, 1 << 62, -(1 << 63)] + [0] * (value > 1)


def sometimes_valid(value):
    if isinstance(value, list):
        return [[each] for each in sometimes_valid(value[0])]
    if not isinstance(value, torch.Tensor):
        return [None, 0, 1, 3]
    huge = value[:1].expand(1 << 40, *value.shape[1:])
    panels = [ones(1, 1, 16, 1), ones(9, 9, 16, 1), ones(9, 9, 16, 2), ones(9, 9, 4, 1)]
    repeated = [value.narrow(dim, 0, 1).expand_as(value) for dim in range(value.dim())]
    return [None, value[:0], value[:1], value[..., :1], value[..., ::2], huge, *panels, *repeated]


NAMES = ["linear_out", "norm_out", "mlp_out", "attention_out", "attention_out:windows", "pack"]
NAMES += ["attend_out", "depthwise_out", "elementwise_out", "attention_out:merged", "merge_out"]
NO_OUTPUT_BIAS = {"mlp_out": [(9, 0)], "attention_out": [(7, 0)]}  # an empty list is valid there
TWO_SIZES = {10: [4, 9], 12: [ones(6, 8), ones(6, 8)]}
REFUSALS = (ValueError, RuntimeError, TypeError)


def variations(name, replacements):
    for place, value in enumerate(valid_arguments(name)):
        for number, replacement in enumerate(replacements(value)):
            arguments = valid_arguments(name)
            arguments[place] = replacement
            yield (place, number), arguments


def call(name, arguments):
    getattr(OPS, name.partition(":")[0]).default(*arguments)


def accepts(name, arguments):
    try:
        call(name, arguments)
    except REFUSALS:
        return False
    return True


@pytest.mark.parametrize("name", NAMES)
def test_wrong_arguments_are_refused(name):
    assert accepts(name, valid_arguments(name))
    accepted = [key for key, each in variations(name, never_valid) if accepts(name, each)]
    assert accepted == NO_OUTPUT_BIAS.get(name.partition(":")[0], [])


@pytest.mark.parametrize("name", NAMES)
def test_unusual_arguments_are_refused_or_harmless(name):
    assert {accepts(name, each) for _, each in variations(name, sometimes_valid)} == {True, False}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("attention_out", {20: 1}, "a shift needs window_bias"),
        ("attention_out", {19: ones(2, 4, 4)}, "no relative positions"),
        ("attention_out:windows", {18: 3}, "grid_rows needs key_tables"),
        ("attention_out:windows", {0: ones(2, 8, 8), 21: 8}, "tokens must be a square, not 8"),
        ("attention_out:windows", {19: ones(2, 3, 3)}, "window must be a square, not 3"),
        ("attention_out:windows", {19: ones(2, 16, 16)}, "window of 4 is larger than the map of 3"),
        ("attention_out:windows", {19: ones(1, 4, 4)}, "each of 2 heads"),
        ("attention_out:windows", {19: ones(2, 4, 9)}, "a square matrix"),
        ("attention_out:windows", {20: 2}, "shift must be from 0 to 1, not 2"),
        ("attention_out:windows", {21: 1}, "every token as a query"),
        ("attention_out", {13: None, 14: None}, "a norm each, or neither"),
        ("attention_out:windows", dict.fromkeys([10, 11, 13, 14], ones(4)), "no norms of q and k"),
        ("mlp_out", {7: True}, "bias of w1 has 9 elements, but the slice has 18"),
        ("mlp_out", {8: [ones(8, 9)] * 2}, "1 sizes need one w2 or one each, not 2"),
        ("mlp_out", {8: [ones(8, 4), ones(8, 9)], **TWO_SIZES}, "every w2 must have a bias"),
        ("mlp_out", {8: [ones(8, 3), ones(8, 9)], 9: [], **TWO_SIZES}, r"the slice is \[8, 4\]"),
        ("attention_out", {23: ones(2, 5)}, "merged tokens have no place"),
        ("attention_out:windows", {24: True}, "merged tokens have no place"),
        ("attention_out:merged", {23: ones(2, 4)}, r"token_sizes must have shape \[2, 5\]"),
        ("attention_out:windows", {25: 3}, "a smaller key_dim takes no"),
        ("attention_out:merged", {25: 5}, "key_dim must be from 1 to 4, not 5"),
        ("merge_out", {4: 3}, "half of the patches, 2, not 3"),
        ("attend_out", {3: 3}, "head_dim 3 does not divide"),
        ("attend_out", {2: ones(2, 4, 8)}, r"v must have shape \[2, 3, 8\]"),
        ("attend_out", {1: ones(2, 0, 8), 2: ones(2, 0, 8)}, "number of keys"),
        ("depthwise_out", {0: ones(2, 5, 8)}, "must be a square, not 5"),
        ("depthwise_out", {1: ones(8, 8)}, r"the slice is \[9, 8\]"),
        ("depthwise_out", {3: ones(1, 4, 8)}, r"residual must have shape \[2, 4, 8\]"),
    ],
)
def test_arguments_that_disagree_are_named(name, changes, message):
    arguments = [changes.get(place, value) for place, value in enumerate(valid_arguments(name))]
    with pytest.raises(ValueError, match=message):
        call(name, arguments)


@pytest.mark.parametrize(
    "name", ["mlp_out", "attention_out:windows", "attend_out", "depthwise_out"]
)
def test_an_output_may_not_overlap_an_input(name):
    x, *arguments, out = valid_arguments(name)
    with pytest.raises(ValueError, match="overlaps"):
        call(name, [x, *arguments, [x] if isinstance(out, list) else x])


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    with pytest.raises(BackendError, match="not sve9"), library.using_instruction_set("sve9"):
        pass

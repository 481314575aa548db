"""No argument can crash an operator: each wrong one, in each place, is refused or harmless."""

import pytest
import torch

from s4ext.errors import BackendError
from s4ext.ops import library

OPS = torch.ops.s4ext


def ones(*shape):
    return torch.ones(shape)


def valid_arguments(name):
    norm, layer = [ones(8), ones(8), 1e-5], lambda *shape: [ones(*shape), ones(shape[0])]
    tables = [ones(2, 30, 4), ones(2, 30, 4), 2]
    return {
        "linear_out": [ones(6, 8), *norm, *layer(5, 8), True, ones(3, 5), ones(6, 5)],
        "norm_out": [ones(2, 3, 8), *norm, ones(2, 8)],
        "mlp_out": [ones(6, 8), *norm, *layer(9, 8), *layer(8, 9), [9], True, [ones(6, 8)]],
        "attention_out": [
            *[ones(2, 5, 8), *norm, *layer(24, 8), *layer(8, 8), [2], 4, *tables],
            *[None, 0, 5, True, [ones(2, 5, 8)]],
        ],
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
    return [] if isinstance(value, bool) else [0, -1, 1 << 20, 1 << 62, -(1 << 63)]


def sometimes_valid(value):
    if isinstance(value, list):
        return [[each] for each in sometimes_valid(value[0])]
    if not isinstance(value, torch.Tensor):
        return [None, 1, 3]
    huge = value[:1].expand(1 << 40, *value.shape[1:])
    panels = [ones(1, 1, 16, 1), ones(9, 9, 16, 1), ones(9, 9, 16, 2), ones(9, 9, 4, 1)]
    return [None, value[:0], value[:1], value[..., :1], value[..., ::2], huge, *panels]


NAMES = ["linear_out", "norm_out", "mlp_out", "attention_out", "pack"]
REFUSALS = (ValueError, RuntimeError, TypeError)


def variations(name, replacements):
    for place, value in enumerate(valid_arguments(name)):
        for number, replacement in enumerate(replacements(value)):
            arguments = valid_arguments(name)
            arguments[place] = replacement
            yield (place, number), arguments


def accepts(name, arguments):
    try:
        getattr(OPS, name).default(*arguments)
    except REFUSALS:
        return False
    return True


@pytest.mark.parametrize("name", NAMES)
def test_wrong_arguments_are_refused(name):
    assert accepts(name, valid_arguments(name))
    assert [key for key, each in variations(name, never_valid) if accepts(name, each)] == []


@pytest.mark.parametrize("name", NAMES)
def test_unusual_arguments_are_refused_or_harmless(name):
    assert {accepts(name, each) for _, each in variations(name, sometimes_valid)} == {True, False}


def test_an_output_may_not_overlap_an_input():
    arguments = valid_arguments("mlp_out")
    arguments[-1] = [arguments[0]]
    with pytest.raises(ValueError, match="overlaps"):
        OPS.mlp_out(*arguments)


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    with pytest.raises(BackendError, match="not sve9"), library.using_instruction_set("sve9"):
        pass

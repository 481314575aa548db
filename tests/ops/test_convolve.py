import pytest
import torch
import torch.nn.functional as F

from s4ext.ops.operands import Layer, Stencil
from s4ext.ops.pytorch import PYTORCH
from tests.ops.cases import Case
from tests.reference import assert_within_tolerance

# The side of a map, and a stencil. The first five have a lone output.
SHAPES = [
    (8, Stencil(8, 8)),
    (5, Stencil(8, 8, after=3)),
    (4, Stencil(4, 4)),
    (1, Stencil(3, 2, 1, 1)),
    (1, Stencil(7, 2, 3, 3)),
    (11, Stencil(4, 4, after=1)),
    (9, Stencil(3, 2, 1, 1)),
]


def reference(maps, weight, stencil):
    padded = F.pad(maps.movedim(3, 1), (stencil.before, stencil.after) * 2)
    filters = weight.unflatten(1, (stencil.size, stencil.size, -1)).movedim(3, 1)
    return F.conv2d(padded.contiguous(), filters.contiguous(), stride=stencil.stride).movedim(1, 3)


@pytest.mark.parametrize(("side", "stencil"), SHAPES)
def test_the_kernels_meet_the_tolerance(target, side, stencil):
    case = Case(target)
    maps, (weight, _) = case.random(3, side, side, 6), case.random_layer(10, 6 * stencil.size**2)
    out = target.kernels.convolve(target.put(maps), case.layer(weight, None), 10, stencil)
    assert_within_tolerance(
        out,
        lambda dtype: reference(maps.double(), weight.double(), stencil).to(dtype),
        target.dtype,
    )


@pytest.mark.parametrize("channels", [16, 24, 64])
@pytest.mark.parametrize(("side", "stencil"), SHAPES)
def test_pytorch_gives_the_right_values_and_gradients_in_bf16(side, stencil, channels):
    generator = torch.Generator().manual_seed(0)
    shapes = (8, side, side, channels), (channels, channels * stencil.size**2)
    inputs = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]

    def value_and_gradients(convolve, dtype):
        leaves = [each.to(dtype).clone().requires_grad_() for each in inputs]
        out = convolve(*leaves)
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    exact = value_and_gradients(lambda x, w: reference(x, w, stencil), torch.float64)
    rounded = value_and_gradients(
        lambda x, w: PYTORCH.convolve(x, Layer(w), channels, stencil), torch.bfloat16
    )
    for actual, expected in zip(rounded, exact, strict=True):
        assert (actual - expected).abs().max() < 0.02 * expected.abs().max()

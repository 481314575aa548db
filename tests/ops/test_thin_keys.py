"""Attention whose queries and keys have fewer channels than its values."""

import pytest
import torch

from s4ext.errors import S4Error
from s4ext.ops import sliced_attention
from s4ext.ops.blas import BLAS
from tests import targets
from tests.ops.cases import ThinCase
from tests.reference import assert_same_bits

TORCH = targets.Target("torch", torch.float32, BLAS)


@pytest.mark.parametrize(
    ("head_dim", "key_dim", "layout"),
    [(64, 24, "prepared"), (64, 16, "plain"), (20, 7, "misaligned"), (9, 1, "prepared")],
)
def test_the_kernels_meet_the_tolerance_with_the_same_bits(target, head_dim, key_dim, layout):
    case = ThinCase(target, [1, 3], head_dim, key_dim, layout=layout, refit=key_dim == 16)
    outs = case.check()
    assert_same_bits(case.run([1], slice(2, 3))[0], outs[0][2:])
    assert_same_bits(case.run([3], queries=1, mean_keys=False)[0], outs[1][:, :1])


@pytest.mark.parametrize("key_dim", [7, 20])
def test_pytorch_meets_the_tolerance(key_dim):
    case = ThinCase(TORCH, [1, 3], 20, key_dim)
    outs = case.check()
    torch.testing.assert_close(case.run([3], queries=1, mean_keys=False)[0], outs[1][:, :1])


def test_pytorch_refuses_what_the_kernels_refuse():
    with pytest.raises(S4Error, match="key_dim must be from 1 to 8, not 9"):
        ThinCase(TORCH, [1], 8, 9).run()
    with pytest.raises(S4Error, match="a smaller key_dim takes no"):
        ThinCase(TORCH, [1], 8, 4, qk_norm=True).run()


def test_the_sliced_operator_has_gradients():
    case = ThinCase(TORCH, [2], 8, 3)
    case.sizes.fill_(1)
    x, weights = case.x.requires_grad_(), case.sliced(2)
    ours, theirs = sliced_attention(x, *weights, 2, 8, key_dim=3), case.parts(x, 2, *weights)[0]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))

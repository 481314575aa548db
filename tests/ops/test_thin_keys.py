"""Attention whose queries and keys have fewer channels than its values."""

import pytest
import torch
import torch.nn.functional as F

from s4ext.errors import S4Error
from s4ext.ops import sliced_attention
from s4ext.ops.blas import BLAS
from tests import targets, tome
from tests.ops.cases import AttentionCase, cast, normalised
from tests.reference import assert_same_bits, assert_within_tolerance

TORCH = targets.Target("torch", torch.float32, BLAS)


class ThinCase(AttentionCase):
    def __init__(self, target, heads, head_dim, key_dim, **case):
        super().__init__(target, 3, 21, 24, heads, head_dim, **case)
        self.key_dim, self.sizes = key_dim, self.random_sizes(3, 21)

    def sliced(self, heads):
        w_qkv, b_qkv, *proj = super().sliced(heads)
        rows = heads * (2 * self.key_dim + self.head_dim)
        return w_qkv[:rows], b_qkv[:rows], *proj

    def run(self, heads=None, images=slice(None), **options):
        sizes = self.input(self.sizes[images])
        return super().run(heads, images, key_dim=self.key_dim, token_sizes=sizes, **options)

    def parts(self, x, heads, w_qkv, b_qkv, w_out, b_out):
        """The branch and the mean keys."""
        by_head = F.linear(x, w_qkv, b_qkv).unflatten(-1, (heads, -1)).transpose(1, 2)
        q, k, v = by_head.split([self.key_dim, self.key_dim, self.head_dim], -1)
        q = q * (self.key_dim / self.head_dim) ** 0.5
        return F.linear(tome.attend(q, k, v, self.sizes.to(x.dtype)), w_out, b_out), k.mean(1)

    def expected(self, heads, dtype, part=0):
        x, *weights = cast(dtype, self.x, *self.sliced(heads))
        branch, keys = self.parts(normalised(x, self.pre_norm), heads, *weights)
        return keys if part else x + branch


def checked(target, head_dim, key_dim, **options):
    case = ThinCase(target, [1, 3], head_dim, key_dim, **options)
    outs = case.run(mean_keys=True)
    for out, (heads, part) in zip(outs, [(1, 0), (3, 0), (1, 1), (3, 1)], strict=True):
        assert_within_tolerance(out, lambda t, h=heads, p=part: case.expected(h, t, p), out.dtype)
    return case, outs


@pytest.mark.parametrize(
    ("head_dim", "key_dim", "layout"),
    [(64, 24, "prepared"), (64, 16, "plain"), (20, 7, "misaligned"), (9, 1, "prepared")],
)
def test_the_kernels_meet_the_tolerance_with_the_same_bits(target, head_dim, key_dim, layout):
    case, outs = checked(target, head_dim, key_dim, layout=layout, refit=key_dim == 16)
    assert_same_bits(case.run([1], slice(2, 3))[0], outs[0][2:])
    assert_same_bits(case.run([3], queries=1)[0], outs[1][:, :1])


@pytest.mark.parametrize("key_dim", [7, 20])
def test_pytorch_meets_the_tolerance(key_dim):
    case, outs = checked(TORCH, 20, key_dim)
    torch.testing.assert_close(case.run([3], queries=1)[0], outs[1][:, :1])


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

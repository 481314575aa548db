"""The operators written out from their definitions, in any type, and the tolerance rule."""

import itertools
import math

import torch
import torch.nn.functional as F


def norm(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}


def mlp(x, w1, b1, w2, b2, activation="gelu", gated=False):
    y = F.linear(x, w1, b1)
    gate, value = y.unflatten(-1, (-1, 2)).unbind(-1) if gated else (y, 1)
    return F.linear(ACTIVATIONS[activation](gate) * value, w2, b2)


def pair_table(tables, grid_rows, grid_columns):
    """R(i, j) for every pair of tokens: [tokens, tokens, head_dim]."""
    places = torch.cartesian_prod(torch.arange(grid_rows), torch.arange(grid_columns))
    entries = torch.zeros(len(places) + 1, len(places) + 1, 2, dtype=torch.long)
    for query, place in enumerate(places, start=1):
        entries[query, 1:] = (places - place).clamp(-14, 14) + 15
    return tables[0][entries[..., 0]] + tables[1][entries[..., 1]]


def attention(x, w_qkv, b_qkv, w_out, b_out, head_dim, relative=None, qk_norm=None):
    """`relative` is (key tables, value tables, grid rows). `qk_norm` is two functions."""
    heads = F.linear(x, w_qkv, b_qkv).unflatten(-1, (-1, 3, head_dim))
    q, k, v = (heads[..., part, :].transpose(1, 2) for part in range(3))
    if qk_norm:
        q, k = qk_norm[0](q), qk_norm[1](k)
    if relative is None:
        mixed = F.scaled_dot_product_attention(q, k, v)
    else:
        key_tables, value_tables, rows = relative
        grid = rows, (x.shape[1] - 1) // rows
        scores = q @ k.mT + torch.einsum("bhid,ijd->bhij", q, pair_table(key_tables, *grid))
        p = (scores / head_dim**0.5).softmax(-1)
        mixed = p @ v + torch.einsum("bhij,ijd->bhid", p, pair_table(value_tables, *grid))
    return F.linear(mixed.transpose(1, 2).flatten(2), w_out, b_out)


def window_attention(x, w_qkv, b_qkv, w_out, b_out, head_dim, bias, shift):
    """One window at a time, by each token's coordinates."""
    side, size = math.isqrt(x.shape[1]), math.isqrt(bias.shape[1])
    padded = math.ceil(side / size) * size
    with_padding = torch.cat([x, torch.zeros_like(x[:, :1])], 1)
    heads = F.linear(with_padding, w_qkv, b_qkv).unflatten(-1, (-1, 3, head_dim))
    mixed = torch.zeros_like(heads[..., 0, :])
    for top, left in itertools.product(range(0, padded, size), repeat=2):
        places = torch.cartesian_prod(top + torch.arange(size), left + torch.arange(size))
        row, column = ((places + shift) % side).T
        tokens = torch.where((places < side).all(1), row * side + column, -1)
        wraps = places >= padded - shift
        mask = -100 * (wraps[:, None] != wraps).any(-1)
        q, k, v = (heads[:, tokens, :, part].transpose(1, 2) for part in range(3))
        scores = q @ k.mT / head_dim**0.5 + bias + mask
        mixed[:, tokens] = (scores.softmax(-1) @ v).transpose(1, 2)
    return F.linear(mixed[:, :-1].flatten(2), w_out, b_out)


def attend(q, k, v, head_dim):
    q, k, v = (each.unflatten(-1, (-1, head_dim)).transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def depthwise(x, filters, bias, residual, gelu):
    side, channels = math.isqrt(x.shape[1]), x.shape[2]
    maps = x.mT.unflatten(2, (side, side))
    weight = filters.T.reshape(channels, 1, 3, 3)
    y = residual + F.conv2d(maps, weight, bias, padding=1, groups=channels).flatten(2).mT
    return F.gelu(y) if gelu else y


def assert_within_tolerance(actual, compute, dtype):
    """`compute(dtype)` is PyTorch's result. The error may be twice its own, plus one rounding."""
    exact = compute(torch.float64)
    assert actual.shape == exact.shape
    rounding = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    allowed = 2 * (compute(dtype).cpu().double() - exact).abs().max() + rounding * exact.abs().max()
    error = (actual.cpu().double() - exact).abs().max()
    assert error <= allowed, f"error {error:.3g} exceeds {allowed:.3g}"


def assert_same_bits(first, second):
    assert first.isfinite().all()
    assert torch.equal(first, second)

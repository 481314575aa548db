"""Random operator calls whose weights are slices of larger tensors of NaN."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F

from s4ext.ops.operands import Layer, Norm, RelativePositions, Windows
from tests import reference, tome

EPS = 1e-5


@dataclass
class Case:
    """`layout` is "prepared" (as the evaluator holds weights), "plain" or "misaligned"."""

    target: object
    layout: str = "prepared"
    seed: int = 0

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(self.seed)

    def random(self, *shape, scale=1.0, shift=0.0):
        """Values that the target's type holds exactly."""
        values = torch.randn(shape, generator=self.generator) * scale + shift
        return values.to(self.target.dtype)

    def random_layer(self, outputs, inputs):
        return self.random(outputs, inputs, scale=inputs**-0.5), self.random(outputs, scale=0.5)

    def random_norm(self, width):
        return self.random(width, scale=0.3, shift=1.0), self.random(width, scale=0.3)

    def random_sizes(self, images, tokens):
        return self.random(images, tokens, scale=1.5).floor().square() + 1

    def embed(self, tensor):
        if self.layout == "misaligned":
            return self.target.embed(tensor, margin=3, offset=1)
        return self.target.embed(tensor)

    def input(self, x):
        """`x` on the target, with NaN between its rows unless the layout is the evaluator's."""
        if self.layout == "prepared":
            return self.target.put(x)
        rows = x.flatten(0, -2)
        return self.embed(rows)[: len(rows), : x.shape[-1]].view(x.shape)

    def layer(self, weight, bias):
        weight = self.embed(weight)
        if self.layout == "prepared":
            weight = self.target.kernels.prepare(weight)
        return Layer(weight, None if bias is None else self.embed(bias))

    def norm(self, norm):
        return None if norm is None else Norm(*map(self.embed, norm), EPS)


def cast(dtype, *tensors):
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


def normalised(x, norm):
    return x if norm is None else reference.norm(x, *cast(x.dtype, *norm), EPS)


class LinearCase(Case):
    def __init__(self, target, rows, inputs, outputs, *, fused=False, residual_rows=None, **case):
        super().__init__(target, **case)
        self.x = self.random(rows, inputs, shift=0.5)
        self.weight, bias = self.random_layer(outputs, inputs)
        self.bias, self.gelu = (bias, True) if fused else (None, False)
        self.pre_norm = self.random_norm(inputs) if fused else None
        self.residual = self.random(residual_rows, outputs) if residual_rows else None

    def run(self, rows=slice(None), **options):
        residual = None if self.residual is None else self.input(self.residual)
        return self.target.kernels.linear(
            self.input(self.x[rows]),
            self.layer(self.weight, self.bias),
            len(self.weight),
            norm=self.norm(self.pre_norm),
            gelu=self.gelu,
            residual=residual,
            **options,
        )

    def expected(self, dtype):
        x, weight, bias, residual = cast(dtype, self.x, self.weight, self.bias, self.residual)
        y = F.linear(normalised(x, self.pre_norm), weight, bias)
        y = F.gelu(y) if self.gelu else y
        return y if residual is None else y + residual.repeat(len(y) // len(residual), 1)

    def check(self, **options):
        reference.assert_within_tolerance(self.run(**options), self.expected, self.target.dtype)


class BranchCase(Case):
    """With `refit`, each size has an output layer of its own."""

    def __init__(self, target, *, refit=False, **case):
        super().__init__(target, **case)
        self.refit, self.refitted = refit, {}

    def draw_refitted(self, sizes, unit):
        for size in sizes if self.refit else ():
            weight, bias = self.random_layer(self.x.shape[-1], size * unit)
            self.refitted[size] = weight, bias if self.fused else None

    def layers(self, sizes):
        weights = self.sliced(sizes[-1])
        own = [self.layer(*self.refitted[size]) for size in sizes if self.refit]
        return self.layer(*weights[:2]), own or self.layer(*weights[2:])


class MlpCase(BranchCase):
    """`fused` adds the norm, the biases and the residual."""

    def __init__(
        self, target, rows, width, hidden, *, fused=True, activation="gelu", gated=False, **case
    ):
        super().__init__(target, **case)
        self.x, self.hidden, self.fused = self.random(rows, width, shift=0.5), hidden, fused
        self.options, self.rows_each = {"activation": activation, "gated": gated}, 1 + gated
        self.w1, b1 = self.random_layer(self.rows_each * hidden[-1], width)
        self.w2, b2 = self.random_layer(width, hidden[-1])
        self.b1, self.b2 = (b1, b2) if fused else (None, None)
        self.pre_norm = self.random_norm(width) if fused else None
        self.draw_refitted(hidden, 1)

    def sliced(self, hidden):
        rows = self.rows_each * hidden
        b1 = None if self.b1 is None else self.b1[:rows]
        return self.w1[:rows], b1, *self.refitted.get(hidden, (self.w2[:, :hidden], self.b2))

    def run(self, hidden=None, rows=slice(None)):
        hidden = hidden or self.hidden
        return self.target.kernels.mlp(
            self.input(self.x[rows]),
            *self.layers(hidden),
            hidden,
            norm=self.norm(self.pre_norm),
            add_input=self.fused,
            **self.options,
        )

    def expected(self, hidden, dtype):
        x, *weights = cast(dtype, self.x, *self.sliced(hidden))
        y = reference.mlp(normalised(x, self.pre_norm), *weights, **self.options)
        return x + y if self.fused else y

    def check(self):
        for hidden, out in zip(self.hidden, self.run(), strict=True):
            reference.assert_within_tolerance(
                out, lambda dtype, hidden=hidden: self.expected(hidden, dtype), self.target.dtype
            )


class AttentionCase(BranchCase):
    """`tokens` is a count, or a grid (rows, columns) for relative positions."""

    def __init__(
        self, target, images, tokens, width, heads, head_dim, *, fused=True, qk_norm=False, **case
    ):
        super().__init__(target, **case)
        self.heads, self.head_dim, self.fused, self.tables = heads, head_dim, fused, None
        if isinstance(tokens, tuple):
            self.grid_rows, tokens = tokens[0], tokens[0] * tokens[1] + 1
            self.tables = [self.random(2, 30, head_dim, scale=0.7) for _ in range(2)]
        self.x = self.random(images, tokens, width, shift=0.2)
        self.w_qkv, b_qkv = self.random_layer(3 * heads[-1] * head_dim, width)
        self.w_out, b_out = self.random_layer(width, heads[-1] * head_dim)
        self.b_qkv, self.b_out = (b_qkv, b_out) if fused else (None, None)
        self.pre_norm = self.random_norm(width) if fused else None
        self.qk_norm = [self.random_norm(head_dim) for _ in range(2 * qk_norm)]
        self.draw_refitted(heads, head_dim)

    def sliced(self, heads):
        inner = heads * self.head_dim
        b_qkv = None if self.b_qkv is None else self.b_qkv[: 3 * inner]
        return (
            self.w_qkv[: 3 * inner],
            b_qkv,
            *self.refitted.get(heads, (self.w_out[:, :inner], self.b_out)),
        )

    def relative(self):
        if self.tables is None:
            return None
        tables = (self.embed(t.flatten())[: t.numel()].view(t.shape) for t in self.tables)
        return RelativePositions(*tables, self.grid_rows)

    def positions(self):
        return {"relative": self.relative()}

    def run(self, heads=None, images=slice(None), queries=None, **options):
        heads = heads or self.heads
        return self.target.kernels.attention(
            self.input(self.x[images]),
            *self.layers(heads),
            heads,
            self.head_dim,
            norm=self.norm(self.pre_norm),
            qk_norm=tuple(map(self.norm, self.qk_norm)) or None,
            queries=queries,
            add_input=self.fused,
            **self.positions(),
            **options,
        )

    def expected(self, heads, dtype):
        x, *weights = cast(dtype, self.x, *self.sliced(heads))
        relative = self.tables and (*cast(dtype, *self.tables), self.grid_rows)
        qk_norm = [partial(normalised, norm=norm) for norm in self.qk_norm]
        y = reference.attention(
            normalised(x, self.pre_norm), *weights, self.head_dim, relative, qk_norm
        )
        return x + y if self.fused else y

    def check(self):
        for heads, out in zip(self.heads, self.run(), strict=True):
            reference.assert_within_tolerance(
                out, lambda dtype, heads=heads: self.expected(heads, dtype), self.target.dtype
            )


class ThinCase(AttentionCase):
    """Queries and keys of `key_dim` channels, on tokens with sizes. The mean keys come last."""

    def __init__(self, target, heads, head_dim, key_dim, **case):
        super().__init__(target, 3, 21, 24, heads, head_dim, **case)
        self.key_dim, self.sizes = key_dim, self.random_sizes(3, 21)

    def sliced(self, heads):
        w_qkv, b_qkv, *proj = super().sliced(heads)
        rows = heads * (2 * self.key_dim + self.head_dim)
        return w_qkv[:rows], b_qkv[:rows], *proj

    def run(self, heads=None, images=slice(None), mean_keys=True, **options):
        options |= {"token_sizes": self.input(self.sizes[images]), "mean_keys": mean_keys}
        return super().run(heads, images, key_dim=self.key_dim, **options)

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

    def check(self):
        outs = self.run()
        for out, (part, heads) in zip(outs, product((0, 1), self.heads), strict=True):
            expected = partial(self.expected, heads, part=part)
            reference.assert_within_tolerance(out, expected, self.target.dtype)
        return outs


class WindowCase(AttentionCase):
    def __init__(self, target, images, side, size, shift, width, heads, head_dim, **case):
        super().__init__(target, images, side**2, width, heads, head_dim, **case)
        self.bias, self.shift = self.random(heads[-1], size**2, size**2), shift

    def positions(self):
        bias = self.embed(self.bias.flatten())[: self.bias.numel()].view(self.bias.shape)
        return {"windows": Windows(bias, self.shift)}

    def expected(self, heads, dtype):
        x, bias, *weights = cast(dtype, self.x, self.bias[:heads], *self.sliced(heads))
        normed = normalised(x, self.pre_norm)
        y = reference.window_attention(normed, *weights, self.head_dim, bias, self.shift)
        return x + y if self.fused else y


class AttendCase(Case):
    def __init__(self, target, images, queries, keys, heads, head_dim, **case):
        super().__init__(target, **case)
        self.head_dim = head_dim
        self.q, self.k, self.v = (
            self.random(images, tokens, heads * head_dim) for tokens in (queries, keys, keys)
        )

    def run(self, images=slice(None), queries=slice(None)):
        inputs = (self.input(each[images]) for each in (self.q[:, queries], self.k, self.v))
        return self.target.kernels.attend(*inputs, self.head_dim)

    def expected(self, dtype):
        return reference.attend(*cast(dtype, self.q, self.k, self.v), self.head_dim)

    def check(self):
        reference.assert_within_tolerance(self.run(), self.expected, self.target.dtype)


class SizedAttendCase(AttendCase):
    def __init__(self, target, *sizes, **case):
        super().__init__(target, *sizes, **case)
        self.sizes = self.random_sizes(*self.k.shape[:2])

    def run(self, images=slice(None)):
        *inputs, sizes = (self.input(x[images]) for x in (self.q, self.k, self.v, self.sizes))
        return self.target.kernels.attend(*inputs, self.head_dim, token_sizes=sizes)

    def expected(self, dtype):
        """As if each key came so many times."""
        outs = []
        for q, k, v, sizes in zip(*cast(dtype, self.q, self.k, self.v, self.sizes), strict=True):
            k, v = (each.repeat_interleave(sizes.long(), 0)[None] for each in (k, v))
            outs.append(reference.attend(q[None], k, v, self.head_dim))
        return torch.cat(outs)


class MergeCase(Case):
    def __init__(
        self, target, images, tokens, width, head_dim, prefix, count, *, sized=True, **case
    ):
        super().__init__(target, **case)
        self.x, self.keys = (
            self.random(images, tokens, width),
            self.random(images, tokens, head_dim),
        )
        self.sizes = self.random_sizes(images, tokens) if sized else None
        self.prefix, self.count = prefix, count

    def run(self, images=slice(None)):
        """Each token, with its size as one more channel."""
        x, keys = self.input(self.x[images]), self.input(self.keys[images])
        sizes = None if self.sizes is None else self.input(self.sizes[images])
        x, sizes = self.target.kernels.merge(x, keys, self.prefix, self.count, token_sizes=sizes)
        return torch.cat([x, sizes[..., None]], -1)

    def check(self, least_gap=1e-5):
        """Images with a nearer tie may differ. A mean is then rounded once, and a size is exact."""
        sizes = torch.ones(self.x.shape[:2]) if self.sizes is None else self.sizes
        inputs = cast(torch.float64, self.x, self.keys, sizes)
        compared = 0
        for out, *own in zip(self.run().cpu(), *inputs, strict=True):
            x, totals, gap = tome.merge(*own, self.prefix, self.count)
            if gap >= least_gap:
                reference.assert_within_tolerance(out[:, :-1], lambda _, x=x: x, out.dtype)
                assert torch.equal(out[:, -1], totals.to(out.dtype))
                compared += 1
        assert compared


class BiasCase(Case):
    def __init__(self, target, rows, width, **case):
        super().__init__(target, **case)
        self.x, self.bias = self.random(rows, 3, width), self.random(width)

    def run(self):
        return self.target.kernels.add_bias(self.input(self.x)[:, :1], self.embed(self.bias))

    def check(self):
        reference.assert_same_bits(self.run().cpu(), self.x[:, :1] + self.bias)


class DepthwiseCase(Case):
    """`fused` is the MLP's form: x is its own residual, and a GELU follows."""

    def __init__(self, target, images, side, channels, *, fused=True, **case):
        super().__init__(target, **case)
        self.x, self.fused = self.random(images, side**2, channels), fused
        self.residual = self.x if fused else self.random(*self.x.shape)
        self.filters, self.bias = self.random(9, channels, scale=0.3), self.random(channels)

    def run(self, images=slice(None)):
        x = self.input(self.x[images])
        residual = x if self.fused else self.input(self.residual[images])
        filters = Layer(self.embed(self.filters), self.embed(self.bias))
        return self.target.kernels.depthwise(x, filters, residual, gelu=self.fused)

    def expected(self, dtype):
        tensors = cast(dtype, self.x, self.filters, self.bias, self.residual)
        return reference.depthwise(*tensors, self.fused)

    def check(self):
        reference.assert_within_tolerance(self.run(), self.expected, self.target.dtype)

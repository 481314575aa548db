"""Fused matrix multiplications in Triton. docs/triton.md explains the design."""
# mypy: disable-error-code="import-untyped, import-not-found"

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource, CompiledKernel

from s4ext.ops.triton_variants import Variant

# A kernel's annotations are its signature, which `argument_types` reads. Triton's own launcher
# would look at the values instead, and compile again for each size that is 1 or that 16 divides.
Data: TypeAlias = tl.tensor
Results: TypeAlias = tl.tensor
Floats: TypeAlias = tl.tensor
Size: TypeAlias = tl.tensor
Count: TypeAlias = tl.tensor
Real: TypeAlias = tl.tensor
# What `_rows` gives.
Rows: TypeAlias = tl.tuple

_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """x * Phi(x), as max(x, 0) - |x| * Phi(-|x|). The polynomial is a minimax fit of log2(Phi(-t)).

    It is as close as fp32's `erf`, which would take the card about as long as the GEMM does.
    """
    t = tl.minimum(tl.abs(x), 6.0)
    power = 2.94760666e-05 * t - 0.000736138551
    power = power * t + 0.00796628557
    power = power * t - 0.0532240383
    power = power * t - 0.458921611
    power = power * t - 1.15114844
    power = power * t - 0.999998987
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) - t * tl.exp2(power)


@triton.jit
def _corner(
    columns: Size, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and column. Neighbours share rows, so x leaves memory once."""
    program, across = tl.program_id(0), tl.cdiv(columns, COLUMNS)
    return program // across * ROWS, program % across * COLUMNS


@triton.jit
def _rows(
    matrix: Data, stride: Size, first: Count, rows: Count, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first row's address, found in 64 bits, and each row's offset from it in 32.

    Rows past the end repeat the last one, which spares the loads a mask.
    """
    offsets = tl.minimum(tl.arange(0, ROWS), rows - 1 - first)[:, None] * stride
    return matrix + first.to(tl.int64) * stride, offsets


@triton.jit
def _load(rows: Rows, first: Size, end: Size, N: tl.constexpr) -> tl.tensor:
    """N columns of `_rows`, with zeros from `end` on."""
    start, offsets = rows
    lane = tl.arange(0, N)[None, :]
    return tl.load(start + first + (offsets + lane), lane < end - first, other=0.0)


@triton.jit
def _load_row(vector: Data, first: Size, end: Size, N: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, N)[None, :]
    return tl.load(vector + first + lane, lane < end - first, other=0.0).to(tl.float32)


@triton.jit
def _store(
    out: Results, values: tl.tensor, top: Count, rows: Count, left: Size, columns: Size
) -> None:
    row, lane = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    corner = out + (top.to(tl.int64) * columns + left)
    inside = (row < rows - top) & (lane < columns - left)
    tl.store(corner + (row * columns + lane), values.to(out.dtype.element_ty), inside)


@triton.jit
def _store_by_halves(
    out: Results, values: tl.tensor, top: Count, rows: Count, left: Size, columns: Size
) -> None:
    """Sums that go on leave no registers for a rounded copy of them all."""
    HALF: tl.constexpr = values.shape[1] // 2
    first, second = values.reshape(values.shape[0], 2, HALF).permute(0, 2, 1).split()
    _store(out, first, top, rows, left, columns)
    _store(out, second, top, rows, left + HALF, columns)


@triton.jit
def _accumulate(
    sums: tl.tensor,
    x_rows: Rows,
    weight_rows: Rows,
    start: Size,
    end: Size,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Nothing stands between a load and the GEMM, so both stay asynchronous."""
    for first in range(start, end, DEPTH):
        x, weight = _load(x_rows, first, end, DEPTH), _load(weight_rows, first, end, DEPTH)
        sums = tl.dot(x, weight.T, sums)
    return sums


@triton.jit
def _row_terms(
    x_rows: Rows, inputs: Size, eps: Real, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and shift that normalise each row."""
    lane = tl.arange(0, DEPTH)[None, :]
    x = _load(x_rows, 0, inputs, DEPTH).to(tl.float32)
    # Moments about the mean of the first channels do not cancel, whatever the row's own mean.
    pivot = tl.div_rn(tl.sum(x, 1), tl.minimum(inputs, DEPTH).to(tl.float32))
    sums = tl.where(lane < inputs, x - pivot[:, None], 0.0)
    squares = sums * sums
    for first in range(DEPTH, inputs, DEPTH):
        x = _load(x_rows, first, inputs, DEPTH).to(tl.float32)
        deviation = tl.where(lane < inputs - first, x - pivot[:, None], 0.0)
        sums += deviation
        squares += deviation * deviation
    offset = tl.sum(sums, 1) / inputs
    variance = tl.sum(squares, 1) / inputs - offset * offset
    # A constant row normalises to zeros. Its scale would only magnify the GEMM's rounding.
    scale = tl.where(variance <= 0, 0.0, tl.rsqrt(tl.abs(variance) + eps))
    return scale, -(pivot + offset) * scale


@triton.jit
def fold_norm(
    x: Data,
    x_stride: Size,
    weight: Data,
    weight_stride: Size,
    bias: Data,
    has_bias: Count,
    norm_weight: Data,
    norm_bias: Data,
    eps: Real,
    folded: Data,
    folded_stride: Size,
    terms: Floats,
    rows: Count,
    inputs: Size,
    columns: Count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Rewrites layer(norm(x)) as scale * (x @ folded.T) + shift * total + offset.

    `terms` gets the columns' totals and offsets, and then the rows' scales and shifts. The first
    programs take the weight and the others take x, so that one launch does both.
    """
    program, weight_programs = tl.program_id(0), tl.cdiv(columns, COLUMNS)
    if program < weight_programs:
        left = program * COLUMNS
        weight_rows = _rows(weight, weight_stride, left, columns, COLUMNS)
        totals = tl.zeros((COLUMNS, DEPTH), tl.float32)
        offsets = tl.zeros((COLUMNS, DEPTH), tl.float32)
        for first in range(0, inputs, DEPTH):
            gamma = _load_row(norm_weight, first, inputs, DEPTH)
            beta = _load_row(norm_bias, first, inputs, DEPTH)
            plain = _load(weight_rows, first, inputs, DEPTH).to(tl.float32)
            rounded = (plain * gamma).to(folded.dtype.element_ty)
            _store(folded, rounded, left, columns, first, folded_stride)
            # Both terms use the weight as it was rounded, so that what should cancel does.
            scaled = rounded.to(tl.float32)
            totals += scaled
            is_normal = tl.abs(scaled) >= (2.0**-14 if rounded.dtype == tl.float16 else 2.0**-100)
            offsets += beta * tl.where(is_normal, scaled / tl.where(is_normal, gamma, 1.0), plain)
        column = left + tl.arange(0, COLUMNS)
        offset = tl.load(bias + column, (column < columns) & (has_bias != 0), other=0.0)
        tl.store(terms + column, tl.sum(totals, 1), column < columns)
        tl.store(terms + columns + column, tl.sum(offsets, 1) + offset, column < columns)
    else:
        top = (program - weight_programs) * ROWS
        scale, shift = _row_terms(_rows(x, x_stride, top, rows, ROWS), inputs, eps, DEPTH)
        row = top + tl.arange(0, ROWS)
        tl.store(terms + 2 * columns + row, scale, row < rows)
        tl.store(terms + 2 * columns + rows + row, shift, row < rows)


@triton.jit
def linear(
    x: Data,
    x_stride: Size,
    weight: Data,
    weight_stride: Size,
    bias: Data,
    has_bias: Count,
    terms: Floats,
    has_terms: Count,
    gelu: Count,
    residual: Data,
    residual_stride: Size,
    residual_rows: Count,
    out: Results,
    rows: Count,
    inputs: Size,
    columns: Size,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """gelu(x @ weight.T + bias) + residual. The `terms` of `fold_norm` take the bias's place."""
    top, left = _corner(columns, ROWS, COLUMNS)
    x_rows = _rows(x, x_stride, top, rows, ROWS)
    weight_rows = _rows(weight, weight_stride, left, columns, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    sums = _accumulate(sums, x_rows, weight_rows, 0, inputs, DEPTH)
    row = top + tl.arange(0, ROWS)[:, None]
    if has_terms:
        total = _load_row(terms, left, columns, COLUMNS)
        offset = _load_row(terms + columns, left, columns, COLUMNS)
        scale = tl.load(terms + 2 * columns + row, row < rows, other=0.0)
        shift = tl.load(terms + 2 * columns + rows + row, row < rows, other=0.0)
        # Each step takes `sums`, or the compiler moves a whole tile through shared memory.
        shifts, totals = tl.broadcast(shift, total)
        sums = tl.fma(shifts, totals, sums * scale + offset)
    elif has_bias:
        sums += _load_row(bias, left, columns, COLUMNS)
    if gelu:
        sums = _gelu(sums)
    if residual_rows:
        repeated = (row % residual_rows).to(tl.int64) * residual_stride
        sums += _load((residual, repeated), left, columns, COLUMNS).to(tl.float32)
    _store(out, sums, top, rows, left, columns)


@triton.jit
def partial_sums(
    x: Data,
    x_stride: Size,
    weight: Data,
    weight_stride: Size,
    bias: Data,
    has_bias: Count,
    residual: Data,
    residual_stride: Size,
    has_residual: Count,
    out0: Results,
    out1: Results,
    out2: Results,
    out3: Results,
    end0: Size,
    end1: Size,
    end2: Size,
    end3: Size,
    siblings: Count,
    rows: Count,
    columns: Size,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """x @ weight.T + bias + residual, written out as the sums pass each sibling's end."""
    top, left = _corner(columns, ROWS, COLUMNS)
    x_rows = _rows(x, x_stride, top, rows, ROWS)
    weight_rows = _rows(weight, weight_stride, left, columns, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    sums = _accumulate(sums, x_rows, weight_rows, 0, end0, DEPTH)
    if has_bias:
        sums += _load_row(bias, left, columns, COLUMNS)
    if has_residual:
        residual_rows = _rows(residual, residual_stride, top, rows, ROWS)
        sums += _load(residual_rows, left, columns, COLUMNS).to(tl.float32)
    _store_by_halves(out0, sums, top, rows, left, columns)
    for _ in range(1, siblings):
        sums = _accumulate(sums, x_rows, weight_rows, end0, end1, DEPTH)
        _store_by_halves(out1, sums, top, rows, left, columns)
        end0, end1, end2 = end1, end2, end3
        out1, out2 = out2, out3


_KERNELS = {"fold_norm": fold_norm, "linear": linear, "partial_sums": partial_sums}
_INTERPRETED = not isinstance(linear, triton.JITFunction)


def argument_types(variant: Variant) -> dict[str, tuple[str, int]]:
    """Each run-time argument's type, and what the compiler may take to divide its value."""
    data_alignment = variant.vector * variant.dtype.itemsize
    types = {
        "Data": (f"*{_TYPE_NAMES[variant.dtype]}", data_alignment),
        "Results": (f"*{_TYPE_NAMES[variant.out_dtype]}", 16),
        "Floats": ("*fp32", 16),
        "Size": ("i32", variant.vector),
        "Count": ("i32", 1),
        "Real": ("fp32", 1),
    }
    annotations = _KERNELS[variant.kernel].fn.__annotations__
    return {name: types[kind] for name, kind in annotations.items() if kind in types}


def compile_variant(variant: Variant, target: Any = None) -> CompiledKernel:
    """For `target`, or else for the current device."""
    types, tile = argument_types(variant), variant.tile
    constants = {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
    signature = {name: kind for name, (kind, _) in types.items()}
    signature |= dict.fromkeys(constants, "constexpr")
    attributes = {
        (index,): [["tt.divisibility", divisor]]
        for index, (_, divisor) in enumerate(types.values())
        if divisor > 1
    }
    source = ASTSource(_KERNELS[variant.kernel], signature, constants, attributes)
    return triton.compile(source, target, {"num_warps": tile.warps, "num_stages": tile.stages})


@functools.cache
def _compiled_for(variant: Variant, device: int) -> CompiledKernel:
    """One for each device, since it is loaded where it is first launched."""
    return compile_variant(variant)


def launch(variant: Variant, programs: int, *arguments: Any) -> None:
    """On the device of the first argument, and on that device's current stream."""
    arguments += variant.tile[:3]
    if _INTERPRETED:
        _KERNELS[variant.kernel][programs,](*arguments)
        return
    device = arguments[0].get_device()
    with torch.cuda.device(device):
        _compiled_for(variant, device)[programs, 1, 1](*arguments)

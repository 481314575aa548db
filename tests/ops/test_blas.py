"""The PyTorch back end's operators: right, and with no work that the plan has saved."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from s4ext.ops import pytorch
from s4ext.ops.blas import BLAS
from s4ext.ops.operands import ACTIVATIONS
from tests import reference
from tests.ops.cases import AttentionCase, LinearCase, MlpCase, WindowCase
from tests.targets import Target, needs_gpu

FP32 = Target("blas", torch.float32, BLAS)
TYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(
    params=[
        *(("blas", dtype) for dtype in TYPES),
        *(pytest.param(("gpu", dtype), marks=needs_gpu) for dtype in TYPES),
    ],
    ids=lambda param: f"{param[0]}-{str(param[1]).removeprefix('torch.')}",
)
def target(request):
    return Target(*request.param, BLAS)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("residual_rows", [None, 5, 20])
def test_linear(target, fused, residual_rows):
    LinearCase(target, 20, 54, 37, fused=fused, residual_rows=residual_rows).check()


@settings(max_examples=15)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=16, unique=True), st.booleans())
def test_any_siblings_meet_the_tolerance(target, hidden, fused):
    MlpCase(target, 40, 54, sorted(hidden), fused=fused, layout="plain").check()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("tokens", [17, (3, 4)])
@pytest.mark.parametrize("queries", [None, 1, 3])
@pytest.mark.parametrize("options", [{}, {"refit": True}, {"qk_norm": True}], ids=str)
def test_attention(target, fused, tokens, queries, options):
    case = AttentionCase(target, 6, tokens, 54, [1, 2, 4], 12, fused=fused, **options)
    for heads, out in zip(case.heads, case.run(queries=queries), strict=True):
        reference.assert_within_tolerance(
            out, lambda dtype, heads=heads: case.expected(heads, dtype)[:, :queries], target.dtype
        )


@pytest.mark.parametrize(("side", "shift"), [(8, 0), (7, 2)])
def test_windows(target, side, shift):
    WindowCase(target, 2, side, 4, shift, 24, [3], 8).check()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_activations_and_refitted_siblings(target, activation, gated):
    MlpCase(target, 13, 54, [5, 47], activation=activation, gated=gated, refit=gated).check()


def flops(work):
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        work()
    return counter.get_total_flops()


def test_siblings_cost_what_the_largest_does():
    case = MlpCase(FP32, 10, 32, [40, 64, 96])
    assert flops(case.run) == 2 * 10 * 2 * 32 * 96


def test_the_class_token_projects_no_other_token():
    few, many = (AttentionCase(FP32, 2, tokens, 64, [2], 32) for tokens in (1, 101))
    added = flops(lambda: many.run(queries=1)) - flops(lambda: few.run(queries=1))
    assert 0 <= added <= 2 * 100 * 2 * 2 * 2 * 64  # two passes over 100 tokens for each head


@needs_gpu
@pytest.mark.parametrize("biased", [False, True])
def test_attention_takes_a_batch_past_a_grids_side(biased, monkeypatch):
    q, k, v = torch.randn(3, pytorch.MAX_GRID_SIDE + 2, 1, 2, 8, device="cuda")
    bias = torch.randn(1, 1, 2, 2, device="cuda") if biased else None
    expected = (q @ k.mT / 8**0.5 + (bias if biased else 0)).softmax(-1) @ v
    batches, attend = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda q, *rest, **options: batches.append(len(q)) or attend(q, *rest, **options),
    )
    torch.testing.assert_close(pytorch.fused_attention(q, k, v, bias), expected, atol=1e-4, rtol=0)
    assert batches == [65535, 2]

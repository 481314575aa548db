"""What the interpreter cannot show: full sizes, streams and graphs."""

import pytest
import torch

from s4ext.ops.operands import Layer
from s4ext.ops.triton_operators import TritonOperators
from tests.ops.cases import AttentionCase, MlpCase
from tests.reference import assert_same_bits
from tests.triton_kernels.conftest import INTERPRETED

pytestmark = pytest.mark.skipif(INTERPRETED, reason="needs compiled kernels")


@pytest.mark.parametrize("width", [216, 448])
def test_branches_that_fill_the_card_meet_the_tolerance(target, width):
    MlpCase(target, 32 * 197, width, [3 * width, 4 * width]).check()
    AttentionCase(target, 32, 197, width, [5, 6, 7], 64).check()


def test_results_repeat_and_a_graph_replays_them(target):
    case, ops = MlpCase(target, 32 * 197, 384, [1152, 1344, 1536]), TritonOperators()
    x, layers = case.input(case.x), (case.layer(case.w1, case.b1), case.layer(case.w2, case.b2))
    norm = case.norm(case.pre_norm)
    expected = ops.mlp(x, *layers, case.hidden, norm=norm, add_input=True)
    # Capture runs on a stream of its own, and a launch on any other is left out of the graph.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = ops.mlp(x, *layers, case.hidden, norm=norm, add_input=True)
    for _ in range(20):
        for out in outs:
            out.fill_(torch.nan)
        graph.replay()
        for out, first in zip(outs, expected, strict=True):
            assert_same_bits(out, first)


def test_outputs_may_lie_past_what_32_bits_count(target):
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of the card's memory")
    rows, columns, ops = 2**21 + 200, 1024, TritonOperators()
    x = torch.randint(-4, 5, (rows, 8), device=target.device).to(target.dtype)
    weight = torch.randint(-4, 5, (columns, 8), device=target.device).to(target.dtype)
    exact = (x[-400:].double() @ weight.double().T).to(target.dtype)
    assert_same_bits(ops.linear(x, Layer(weight), columns)[-400:], exact)
    assert_same_bits(ops.partial_sums(x, Layer(weight), [8], columns, None)[0][-400:], exact)

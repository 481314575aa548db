"""What launches ask the compiler for. The tensors have shapes and strides, and no memory."""

import itertools
from collections import defaultdict

import pytest
import torch

from s4ext.bench.workloads import SHUNTED, SMALL
from s4ext.evaluation.weights import PreparedWeights
from s4ext.ops import triton_variants
from s4ext.ops.operands import Layer, Norm, align_rows
from s4ext.ops.triton_variants import LARGE_WGMMA, Card
from s4ext.steps.step import Branch
from s4ext.supernet import Supernet
from tests.triton_kernels.conftest import WatchedOperators, needs_triton
from tests.triton_kernels.machine_code import variants

pytestmark = needs_triton

CARDS = {80: Card(has_wgmma=False, multiprocessors=108), 90: Card(True, 132)}


def operators_for(architecture, monkeypatch):
    monkeypatch.setattr(triton_variants, "card_of", lambda device: CARDS[architecture])
    return WatchedOperators(run=False)


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize("architecture", CARDS)
def test_all_sizes_together_take_exactly_the_variants_that_are_compiled(architecture, monkeypatch):
    ops = operators_for(architecture, monkeypatch)
    weight, vector = align_rows(empty(1800, 1800)), empty(1800)
    sizes = [1, 10, 56, 384, 756]
    for rows, inputs, outputs in itertools.product([1, 16, 50_433], sizes, sizes):
        x, residual, layer = empty(rows, inputs), empty(rows, outputs), Layer(weight, vector)
        ops.linear(x, Layer(weight), outputs, residual=residual[:1])
        ops.linear(x, layer, outputs, norm=Norm(vector, vector, 1e-6), gelu=True)
        ops.linear(x, layer, outputs, out_fp32=True)
        ops.partial_sums(x, layer, [inputs], outputs, None)
        ops.partial_sums(x, layer, [min(8, inputs)] * 4 + [inputs], outputs, residual)
    assert set(ops.variants) == set(variants(architecture))


def run_space(space, ops):
    """Each kind of step at each width and size, on two batches, with every set of siblings."""
    with torch.device("meta"):
        supernet = Supernet(space)
    weights, side = PreparedWeights(supernet, ops, torch.bfloat16), space.family.image_size
    outputs, siblings = {}, defaultdict(dict)
    for batch, subnet in itertools.product([1, 256], space.sample(20)):
        x = empty(batch, 3, side, side)
        for step in supernet.steps(subnet):
            key = type(step), x.shape, step.output_elements, step.macs
            if key not in outputs:
                outputs[key] = step.run(ops, weights, x)
            if isinstance(step, Branch):
                siblings[step.sibling_key, x.shape][step.size] = step
            x = outputs[key]
    alike = {(shape, *sorted(steps)): steps for (_, shape), steps in siblings.items()}
    for (shape, *sizes), steps in alike.items():
        for chosen in [*itertools.combinations(sizes, 2), sizes]:
            steps[chosen[-1]].run_siblings(ops, weights, empty(*shape), chosen)


@pytest.mark.parametrize("workload", [SMALL, SHUNTED], ids=lambda each: each.name)
def test_a_space_whose_widths_8_divides_takes_full_vectors_and_few_variants(workload, monkeypatch):
    ops = operators_for(90, monkeypatch)
    run_space(workload.space, ops)
    assert len(ops.variants) > 100
    body = {variant for variant in ops.variants if variant.out_dtype == torch.bfloat16}
    assert {variant.vector for variant in body} == {8}
    assert LARGE_WGMMA in {variant.tile for variant in body}
    assert len(set(ops.variants)) <= 6
    assert set(ops.variants) <= set(variants(90))

"""The CUDA code paths that the small calls of tests/ops do not reach, emulated and on a GPU."""

import mmap

import pytest
import torch

from benchmarks.memory import peak_bytes
from s4ext.ops.operands import Layer, Windows
from tests import emulator, targets
from tests.cuda.workloads import FUSED_MLP_WIDTHS, WORKLOADS, result
from tests.ops.cases import AttentionCase, LinearCase, MlpCase, WindowCase
from tests.reference import assert_same_bits


@pytest.fixture
def many_rows(target):
    """Enough rows for the fused kernels and the large tiles. Five rows never take those."""
    if target.kind == "gpu":
        yield 128 * torch.cuda.get_device_properties().multi_processor_count + 5
    else:
        with emulator.card(emulator.Card(multiprocessors=3)):
            yield 128 + 5


def run_expecting(target, kernel, call):
    """The emulator can also tell that the call took the kernel that the test means."""
    if target.kind == "gpu":
        return call()
    with emulator.recording() as launches:
        outcome = call()
    assert any(launch.kernel.startswith(kernel) for launch in launches)
    return outcome


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_meet_the_tolerance(target, name):
    WORKLOADS[name](target).check()


@pytest.mark.parametrize("width", FUSED_MLP_WIDTHS)
def test_the_fused_mlp_has_the_bits_of_separate_kernels(target, many_rows, width):
    case = MlpCase(target, many_rows, width, [100, 141])
    fused = run_expecting(target, "fused_mlp", case.run)
    separate = run_expecting(target, "gemm", lambda: case.run(rows=slice(-5, None)))
    assert_same_bits(torch.stack(separate), torch.stack(fused)[:, -5:])
    case.check()


@pytest.mark.parametrize(
    ("kernel", "inputs", "options"),
    [
        ("norm_gemm", 216, {"fused": True}),
        ("norm_gemm", 40, {"fused": True, "residual_rows": 1}),
        ("gemm_kernel<{},128", 216, {"residual_rows": 1}),
    ],
)
def test_large_products_have_the_bits_of_small_ones(target, many_rows, kernel, inputs, options):
    case = LinearCase(target, many_rows, inputs, 110, **options)
    large = run_expecting(target, kernel.format(emulator.TYPE_NAMES[target.dtype]), case.run)
    assert_same_bits(case.run(rows=slice(-5, None)), large[-5:])
    case.check()


def test_attention_on_many_images_has_the_bits_of_one(target, many_rows):
    case = AttentionCase(target, -(-many_rows // 50), (7, 7), 72, [1, 2], 64)
    many = run_expecting(target, "norm_gemm", case.run)
    assert_same_bits(torch.stack(case.run(images=slice(-1, None))), torch.stack(many)[:, -1:])
    case.check()


@pytest.mark.parametrize("tokens", [15, 31, 33, 47, 48, 49, 63, 113, 128, 129])
@pytest.mark.parametrize("relative", [False, True])
def test_token_counts_at_the_edges_of_tiles(target, tokens, relative):
    AttentionCase(target, 1, (1, tokens - 1) if relative else tokens, 16, [1], 16).check()


@pytest.mark.parametrize("grid", [(15, 15), (1, 78), (1, 79), (3, 77), (80, 2), (75, 5)], ids=str)
def test_grids_at_the_edges_of_the_slot_counts(target, grid):
    case = AttentionCase(target, 1, grid, 16, [1], 8, fused=False)
    case.check()
    assert_same_bits(case.run(queries=19)[0], case.run()[0][:, :19])


def test_huge_scores_do_not_overflow(target):
    """Queries and keys near the top of fp16's range, and values that stay small."""
    case = AttentionCase(target, 1, 70, 32, [1], 64, fused=False)
    case.w_qkv[: 2 * 64] *= 2**13 if target.dtype == torch.float16 else 2**17
    case.x = case.x.sign() * 1.5
    case.check()


def test_more_head_siblings_than_one_launch_takes(target):
    AttentionCase(target, 1, 5, 16, list(range(1, 11)), 8).check()


@pytest.mark.parametrize(
    ("side", "head_dim"), [(56, 28), (28, 36), (14, 64), (7, 56), (7, 72), (10, 36)]
)
def test_the_maps_and_heads_of_swin(target, side, head_dim):
    WindowCase(target, 1, side, 7, 3 if side > 7 else 0, 16, [1], head_dim).check()


def test_windows_on_many_images_have_the_bits_of_one(target, many_rows):
    case = WindowCase(target, -(-many_rows // 64), 8, 7, 3, 56, [1, 2], 28)
    many = run_expecting(target, "norm_gemm", case.run)
    assert_same_bits(torch.stack(case.run(images=slice(-1, None))), torch.stack(many)[:, -1:])


def int8_layer(case, outputs, inputs):
    weight, bias = map(case.target.put, case.random_layer(outputs, inputs))
    return Layer(case.target.kernels.prepare_int8(weight, case.random(inputs).exp()), bias)


def test_an_int8_mlp_has_the_bits_of_its_layers_one_by_one(target):
    """So it is as exact as `linear`, which tests/ops compares with the reference code by code."""
    case, kernels = MlpCase(target, 131, 136, [1, 100, 128, 129, 145, 256, 300]), target.kernels
    x, norm = case.input(case.x), case.norm(case.pre_norm)
    fc1, fc2 = int8_layer(case, 300, 136), int8_layer(case, 136, 300)
    hidden = kernels.linear(kernels.norm(x[:, None], norm), fc1, 300, gelu=True)
    for layers in (fc2, [fc2] * len(case.hidden)):
        outs = kernels.mlp(x, fc1, layers, case.hidden, norm=norm, add_input=True)
        for size, out in zip(case.hidden, outs, strict=True):
            assert_same_bits(out, kernels.linear(hidden[:, :size], fc2, 136, residual=x))


@pytest.mark.parametrize("refitted", [False, True])
def test_more_int8_siblings_take_no_more_scratch(target, refitted):
    """`memory_limit` counts their outputs, and the scratch of one."""
    case, kernels = MlpCase(target, 32, 8, range(121, 138)), target.kernels
    x, fc1, fc2 = case.input(case.x), int8_layer(case, 137, 8), int8_layer(case, 8, 137)

    def scratch(sizes):
        outs, layers = [], [fc2] * len(sizes) if refitted else fc2
        peak = peak_bytes(lambda: outs.extend(kernels.mlp(x, fc1, layers, sizes)), target.device)
        assert_same_bits(outs[-1], kernels.mlp(x, fc1, fc2, [137])[0])
        return peak - sum(out.nbytes for out in outs)

    assert scratch(case.hidden) <= scratch(case.hidden[-8:])


@pytest.mark.parametrize("head_dim", [64, 28])
def test_int8_attention_has_the_bits_of_its_layers_one_by_one(target, head_dim):
    case, kernels = AttentionCase(target, 2, 9, 24, [1, 2, 5], head_dim), target.kernels
    x, inner = case.input(case.x), 5 * head_dim
    qkv, proj = int8_layer(case, 3 * inner, 24), int8_layer(case, 24, inner)
    parts = kernels.linear(x, qkv, 3 * inner).unflatten(-1, (5, 3, head_dim)).unbind(-2)
    mixed = kernels.attend(*(part.flatten(-2) for part in parts), head_dim)
    outs = kernels.attention(x, qkv, proj, case.heads, head_dim)
    for heads, out in zip(case.heads, outs, strict=True):
        assert_same_bits(out, kernels.linear(mixed[..., : heads * head_dim], proj, 24))


def spread_out(target, tensor):
    """The same rows, so far apart that the last starts beyond 2^32 elements."""
    stride = -(-(1 << 29) // (len(tensor) - 1)) * 8
    elements = stride * len(tensor)
    if target.kind == "gpu":
        if torch.cuda.mem_get_info()[0] < 2 * elements + (1 << 30):
            pytest.skip("needs 12 GB of free GPU memory")
        memory = torch.empty(elements, dtype=target.dtype, device=target.device)
    else:
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)  # only the pages in use take memory
        pages = mmap.mmap(-1, 2 * elements, flags=mmap.MAP_PRIVATE | no_reserve)
        memory = torch.frombuffer(pages, dtype=target.dtype)
    return memory.as_strided(tensor.shape, (stride, 1)).copy_(tensor)


@pytest.mark.parametrize("far", ["x", "weight"])
def test_offsets_are_64_bit(target, far):
    case = MlpCase(target, 18, 24, [24])
    near = {"x": target.put(case.x), "weight": target.put(torch.cat([case.w1, case.w2]))}
    windows = Windows(target.put(case.random(2, 4, 4)), 1)
    norm, kernels = case.norm(case.pre_norm), target.kernels

    def every_operator(x, weight):
        layer, images = Layer(weight), x.unflatten(0, (2, 9))
        int8 = Layer(kernels.prepare_int8(weight))
        return [
            kernels.linear(x, layer, 48),
            kernels.linear(x[:, 1:], Layer(weight[:, 1:]), 24, norm=norm, residual=x),
            *kernels.mlp(x, int8, int8, [24], norm=norm, add_input=True),
            kernels.norm(images, norm),
            kernels.norm(x[:, None], norm),
            kernels.norm(images, None),
            kernels.add_bias(x, weight[-1]),
            *kernels.mlp(x, layer, Layer(weight[24:]), [24], norm=norm, add_input=True),
            *kernels.attention(images, layer, layer, [2], 8, norm=norm, add_input=True),
            *kernels.attention(images, layer, layer, [2], 8, queries=1, add_input=True),
            *kernels.attention(images, layer, layer, [2], 6, queries=4, add_input=True),
            *kernels.attention(images, layer, layer, [2], 8, windows=windows),
            kernels.attend(images, images[:, ::8], images[:, 2:4], 8),
            *kernels.merge(images, images, 1, 3, token_sizes=images[:, 0, :9].abs() + 1),
            kernels.attend(x[None], x[None], x[None], 8),
            kernels.attend(images, images, images, 6),
            kernels.depthwise(images, Layer(weight[::5], weight[1]), images, gelu=True),
            kernels.depthwise(x[None, :16], Layer(weight, weight[1]), x[None, 2:], gelu=False),
        ]

    results = every_operator(**{**near, far: spread_out(target, near[far])})
    for actual, expected in zip(results, every_operator(**near), strict=True):
        assert_same_bits(actual, expected)


@targets.needs_gpu
def test_a_gpu_runs_the_kernels_on_the_current_stream():
    """A graph captures only what is launched on its own stream."""
    with targets.open_target("gpu", torch.bfloat16) as target:
        case = LinearCase(target, 9, 64, 64)
        x, layer = case.input(case.x), case.layer(case.weight, None)
        expected, graph = result(case), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = target.kernels.linear(x, layer, 64)
        graph.replay()
        assert_same_bits(out, expected)

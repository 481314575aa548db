"""What the emulator counts: bank conflicts, bytes of global memory and multiply-adds."""

import pytest

from tests import emulator, targets
from tests.cuda import traffic
from tests.cuda.workloads import record_all
from tests.ops.cases import AttentionCase, MlpCase
from tests.ops.int8_cases import in_int8


def between_launches(rows, width, inner):
    """Attention writes and reads q, k, v and the mixed values, and reads x again."""
    return 2 * rows * (8 * inner + width)


WINDOW_BIAS_COPY = 2 * 2 * 12 * 49 * 56  # written and read, with its rows padded
WEIGHT_COPIES = 2 * 2 * 4 * 336 * 384  # the same, with heads of 28 padded to 32
# The launches, and the bytes beyond the minimum, of the calls that take more than one.
COMPOSED = {
    "attention": (3, between_launches(394, 384, 384)),
    "relative attention": (3, between_launches(394, 384, 384)),
    "window attention": (4, between_launches(392, 384, 384) + WINDOW_BIAS_COPY),
    "window attention, head 28": (
        7,
        between_launches(392, 336, 384) + WINDOW_BIAS_COPY + WEIGHT_COPIES,
    ),
}


@pytest.mark.parametrize("target", targets.EMULATOR, indirect=True)
def test_no_kernel_has_a_race_or_a_bank_conflict(target):
    launches = record_all(target)
    own_type = emulator.TYPE_NAMES[target.dtype]
    every = {name for name in emulator.kernel_names().values() if own_type in name}
    assert {launch.kernel for launch in launches} == every | {"copy_kernel", "rank_kernel"}
    assert {(each.kernel, *each.conflicts) for each in launches if each.bank_conflicts} == set()


@pytest.mark.parametrize("name", traffic.CALLS)
def test_bytes_moved_are_the_minimum(emulated, name):
    counted = traffic.measure(traffic.CALLS[name](emulated))
    launches, extra_bytes = COMPOSED.get(name, (1, 0))
    assert len(counted.launches) == launches
    assert counted.moved == pytest.approx(counted.minimum + extra_bytes, rel=0.02)
    assert counted.total("narrow_written_bytes") == 0
    assert {each.kernel for each in counted.launches if each.narrow_read_bytes} <= {"copy_kernel"}
    assert counted.total("bank_conflicts") == 0


def test_an_int8_mlp_moves_its_hidden_layer_only_as_codes(emulated):
    rows, width, hidden = 256, 128, 512
    counted = traffic.measure(in_int8(MlpCase(emulated, rows, width, [hidden])))
    stream = 3 * 2 * rows * width  # x is read twice
    codes = 2 * rows * (width + hidden) * (1 + 4 / 128)  # written and read, with their steps
    weights = 2 * width * hidden + (32 + 4 + 2) * (width + hidden)  # a scale costs a sector
    assert len(counted.launches) == 3
    assert counted.moved == pytest.approx(stream + codes + weights, rel=0.002)
    assert counted.total("multiply_adds") == 2 * rows * width * hidden


def test_an_int8_sibling_costs_only_its_unfinished_group(emulated):
    together, widest = (
        traffic.measure(in_int8(MlpCase(emulated, 32, 128, sizes))).total("multiply_adds")
        for sizes in ([128, 192, 256], [256])
    )
    assert together - widest == 32 * 128 * 128


def test_siblings_cost_the_arithmetic_of_the_widest(emulated):
    for case, sizes in [
        (lambda hidden: MlpCase(emulated, 40, 64, hidden), [192, 224, 256]),
        (lambda heads: AttentionCase(emulated, 1, 17, 64, heads, 64), [1, 2, 3]),
    ]:
        together, widest = (traffic.measure(case(each)) for each in (sizes, sizes[-1:]))
        assert together.total("multiply_adds") == widest.total("multiply_adds") > 0


@pytest.mark.parametrize(("tokens", "padded"), [(50, 64), (65, 80), (197, 208)])
def test_attention_pads_tokens_to_16_only(emulated, tokens, padded):
    _, attention, _ = traffic.measure(AttentionCase(emulated, 1, tokens, 64, [1], 64)).launches
    assert attention.multiply_adds == 2 * padded**2 * 64

"""What the emulator counts: bank conflicts, bytes of global memory and multiply-adds."""

import pytest

from tests import emulator, targets
from tests.cuda import traffic
from tests.cuda.workloads import record_all
from tests.ops.cases import AttentionCase, MlpCase

ACTIVATION_BYTES = 2 * traffic.ROWS * traffic.WIDTH


@pytest.mark.parametrize("target", targets.EMULATOR, indirect=True)
def test_no_kernel_has_a_race_or_a_bank_conflict(target):
    launches = record_all(target)
    own_type = emulator.TYPE_NAMES[target.dtype]
    every = {name for name in emulator.kernel_names().values() if own_type in name}
    assert {launch.kernel for launch in launches} == every | {"copy_kernel"}
    assert {(each.kernel, *each.conflicts) for each in launches if each.bank_conflicts} == set()


@pytest.mark.parametrize("name", traffic.CALLS)
def test_bytes_moved_are_the_minimum(emulated, name):
    """Attention also writes and reads q, k, v and the mixed values, and reads x again."""
    counted = traffic.measure(traffic.CALLS[name](emulated))
    launches, between_launches = (3, 9 * ACTIVATION_BYTES) if "attention" in name else (1, 0)
    assert len(counted.launches) == launches
    assert counted.moved == pytest.approx(counted.minimum + between_launches, rel=0.02)
    assert counted.total("narrow_read_bytes", "narrow_written_bytes") == 0
    assert counted.total("bank_conflicts") == 0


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

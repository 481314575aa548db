"""With fewer images than threads, the CPU's attention divides the rows of an image."""

import pytest

from tests import targets
from tests.ops.cases import AttentionCase, ThinCase
from tests.ops.test_int8 import in_int8
from tests.reference import assert_same_bits

CASES = {
    "plain": lambda target: AttentionCase(target, 1, 127, 54, [1, 3], 24),
    "normed": lambda target: AttentionCase(target, 2, 19, 33, [2, 5], 7, qk_norm=True, refit=True),
    "relative": lambda target: AttentionCase(target, 1, (5, 6), 54, [1, 2], 16, fused=False),
    "merged": lambda target: ThinCase(target, [1, 3], 20, 7),
}


@pytest.fixture(params=targets.CPU)
def target(request):
    with targets.open_target(*request.param) as opened:
        yield opened


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize("int8", [False, True])
def test_the_number_of_threads_changes_no_bit_of_attention(target, kind, int8):
    if int8 and target.kind == "software_bf16_dot":
        pytest.skip("it has no int8 kernels")
    case = in_int8(CASES[kind](target)) if int8 else CASES[kind](target)
    for count, queries in [(2, None), (4, None), (4, 1), (6, 13)]:
        with targets.threads(1):
            alone = case.run(queries=queries)
        with targets.threads(count):
            divided = case.run(queries=queries)
        for each, expected in zip(divided, alone, strict=True):
            assert_same_bits(each, expected)

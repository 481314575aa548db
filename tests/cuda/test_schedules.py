"""No order of execution, and no card, changes a bit."""

import pytest

from tests import emulator
from tests.cuda.workloads import WORKLOADS, result
from tests.ops.cases import MlpCase
from tests.reference import assert_same_bits


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_schedule_gives_the_same_bits(emulated, name):
    case = WORKLOADS[name](emulated)
    expected = result(case)
    for schedule in emulator.SCHEDULES[1:]:
        with emulator.schedule(schedule):
            assert_same_bits(result(case), expected)


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_card_gives_the_same_bits(emulated, name):
    """Less shared memory means fewer stages and warps; more multiprocessors mean no fusion."""
    case = WORKLOADS[name](emulated)
    expected = result(case)
    for card in [*emulator.CARDS.values(), emulator.Card(multiprocessors=132)]:
        with emulator.card(card):
            assert_same_bits(result(case), expected)


@pytest.mark.parametrize("card", emulator.CARDS.values(), ids=emulator.CARDS)
def test_every_width_fits_the_card(emulated, card):
    """Through the widest fused kernels that the card takes, and on to the separate ones."""
    with emulator.card(card):
        for width in range(64, 897, 64):
            MlpCase(emulated, 2, width, [40]).check()


def test_a_card_without_the_instructions_is_refused(emulated):
    with emulator.card(emulator.Card(capability=7)), pytest.raises(RuntimeError, match=r"8\.0"):
        WORKLOADS["row norm"](emulated).run()

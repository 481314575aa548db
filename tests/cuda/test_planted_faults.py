"""Breaks each barrier and each wait of the real kernels in turn. The emulator must see it."""

import itertools
import re

import pytest
import torch

from tests import emulator
from tests.building import ROOT
from tests.cuda.workloads import WORKLOADS, result

# These give "norm and product" pipelines of four, three and two stages.
CARDS = [emulator.Card(shared_limit=kilobytes * 1024) for kilobytes in (227, 140, 120)]
CANDIDATES = ["norm and product", "mean norm", "head 16", "grid 8x8, head 64"]


def sites(call):
    """Every "file:line" where the kernels make this call."""
    found = [
        f"{path.name}:{number}"
        for path in sorted((ROOT / "csrc" / "cuda").iterdir())
        for number, line in enumerate(path.read_text().splitlines(), start=1)
        if re.search(call + r"\(\);", line) and path.name != "ptx.h"
    ]
    assert found
    return found


BLOCK_BARRIERS, WARP_BARRIERS = sites("block_barrier"), sites("warp_barrier")
WAITS = sites(r"wait_for_copies<\d>")


def first_to_reach(target, site):
    """A card and a case that pass `site`, with no race while it is intact."""
    for name, card in itertools.product(CANDIDATES, CARDS):
        case = WORKLOADS[name](target)
        with emulator.card(card), emulator.recording() as launches:
            case.run()
        if any(site in launch.barriers + launch.waits for launch in launches):
            return card, case
    pytest.fail(f"no workload reaches {site}")


@pytest.mark.parametrize("site", BLOCK_BARRIERS + WARP_BARRIERS + WAITS)
def test_a_missing_barrier_or_a_wait_count_too_high_is_reported_as_a_race(emulated, site):
    card, case = first_to_reach(emulated, site)
    with (
        pytest.raises(RuntimeError, match="a race with"),
        emulator.card(card),
        emulator.fault(site),
        emulator.recording(),
    ):
        case.run()


@pytest.mark.parametrize(
    ("name", "planted"),
    [
        ("windows of 7, head 28", BLOCK_BARRIERS + WARP_BARRIERS + WAITS),
        # After a second stage of keys, a block barrier stands in for one of the warp's.
        ("window of 14, head 32", BLOCK_BARRIERS + WAITS),
        ("attend", BLOCK_BARRIERS + WAITS),
    ],
    ids=["one stage", "four stages", "attend"],
)
def test_faults_are_also_reported_in_windows_and_in_attend(emulated, name, planted):
    case = WORKLOADS[name](emulated)
    with emulator.recording() as launches:
        case.run()
    (attention,) = (each for each in launches if each.kernel.startswith("attention"))
    passed = set(attention.barriers + attention.waits).intersection(planted)
    assert len(passed) >= 2
    for site in sorted(passed):
        with (
            pytest.raises(RuntimeError, match="a race with"),
            emulator.fault(site),
            emulator.recording(),
        ):
            case.run()


@pytest.mark.parametrize("card", ["sm_80", "sm_90"], ids=["two stages", "three stages"])
def test_faults_are_also_reported_in_int8(emulated, card):
    case = WORKLOADS["int8 mlp"](emulated)
    with emulator.card(emulator.CARDS[card]):
        with emulator.recording() as launches:
            case.run()
        (barrier,), (wait,) = launches[-1].barriers, launches[-1].waits
        for site in (barrier, wait):
            with (
                pytest.raises(RuntimeError, match="a race with"),
                emulator.fault(site),
                emulator.recording(),
            ):
                case.run()


def changes_the_result(target, site, schedule):
    card, case = first_to_reach(target, site)
    with emulator.card(card), emulator.schedule(schedule):
        sound = result(case)
        with emulator.fault(site):
            return not torch.equal(result(case), sound)


@pytest.mark.parametrize("site", BLOCK_BARRIERS)
def test_a_missing_block_barrier_also_gives_wrong_numbers(emulated, site):
    assert changes_the_result(emulated, site, emulator.SCHEDULES[0])


def test_a_wrong_wait_count_gives_wrong_numbers_only_if_copies_land_late(emulated):
    assert changes_the_result(emulated, WAITS[0], "late-forward")
    assert not changes_the_result(emulated, WAITS[0], "early-forward")

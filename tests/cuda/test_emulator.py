"""The emulator's own checks fire, on small kernels that each break one rule."""

import pytest

from tests import emulator

KB = 1024


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("misaligned global load", "misaligned global access"),
        ("misaligned global store", "misaligned global access"),
        ("misaligned copy", "misaligned global access"),
        ("oversized copy", "size outside 0 to 16"),
        ("abandoned copy", "still in flight"),
        ("misaligned ldmatrix", "misaligned shared access"),
        ("shared overrun", "out of bounds"),
        ("divergent shuffle", "divergent threads"),
        ("divergent barrier", "divergent threads"),
    ],
)
def test_a_broken_rule_ends_the_launch_and_the_next_one_runs(kernel, message):
    with pytest.raises(RuntimeError, match=message):
        emulator.run_broken(kernel)
    assert not emulator.run_broken("empty").any()


def test_shared_memory_starts_as_nan():
    assert emulator.run_broken("unwritten shared").isnan().all()


@pytest.mark.parametrize(
    "sizes",
    [
        {"blocks": 0},
        {"blocks": 1 << 31},
        {"threads": 0},
        {"threads": 1024 + 32},
        {"shared_bytes": 48 * KB + 1},
    ],
    ids=str,
)
def test_launch_limits_are_enforced(sizes):
    emulator.run_broken("word stride 1", threads=1024, shared_bytes=48 * KB)
    with pytest.raises(RuntimeError, match="could not launch"):
        emulator.run_broken("word stride 1", **sizes)


def test_an_opt_in_holds_for_one_size_one_kernel_and_one_card():
    with emulator.card(emulator.CARDS["sm_86"]):
        emulator.run_broken("empty", shared_bytes=99 * KB, opt_in=99 * KB)
        with pytest.raises(RuntimeError, match="could not opt in"):
            emulator.run_broken("empty", opt_in=99 * KB + 1)
        with pytest.raises(RuntimeError, match="could not launch"):
            emulator.run_broken("empty", shared_bytes=65 * KB, opt_in=64 * KB)
        with pytest.raises(RuntimeError, match="could not launch"):
            emulator.run_broken("word stride 2", shared_bytes=64 * KB)
    with emulator.card(emulator.CARDS["sm_80"]), pytest.raises(RuntimeError, match="not launch"):
        emulator.run_broken("empty", shared_bytes=64 * KB)


@pytest.mark.parametrize(
    ("kernel", "extra_cycles"),
    [("word stride 1", 0), ("word stride 2", 1), ("ldmatrix stride 64", 4 * 3)],
)
def test_bank_conflicts_are_counted(kernel, extra_cycles):
    with emulator.recording() as launches:
        emulator.run_broken(kernel, threads=32)
    assert [launch.bank_conflicts for launch in launches] == [extra_cycles]


def test_each_order_runs_warps_and_lanes_differently():
    turns = {}
    for order in ("forward", "reversed", "shuffled"):
        with emulator.schedule(f"late-{order}"):
            turns[order] = emulator.run_broken("racing counter").tolist()
    assert turns["forward"] == list(range(64)) == turns["reversed"][::-1]
    assert turns["shuffled"] not in (turns["forward"], turns["reversed"])
    assert sorted(turns["shuffled"]) == turns["forward"]

"""Memory checks under a container's limit, on made-up control groups."""

import pytest
import torch

import s4ext
from s4ext import devices
from tests.pipeline import tiny

GIB, NO_LIMIT = 1 << 30, 2**63 - 4096


def pretend(monkeypatch, folder, groups, files):
    for name, text in {"own": groups, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(devices, "_OWN_GROUPS", folder / "own")
    monkeypatch.setattr(devices, "_GROUPS", folder)
    monkeypatch.setattr("os.sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 1 << 22}.get)


@pytest.mark.parametrize(
    ("groups", "files", "gib"),
    [
        ("0::/", {"memory.max": 2 * GIB}, 2),
        ("0::/", {"memory.max": "max"}, 16),
        ("0::/", {"memory.max": 99 * GIB}, 16),
        ("0::/job/step", {"job/memory.max": 3 * GIB, "job/step/memory.max": "max"}, 3),
        ("0::/mine", {"other/memory.max": GIB}, 16),
        ("3:cpu:/x\n4:memory:/docker/a1\n0::/", {"memory/memory.limit_in_bytes": 4 * GIB}, 4),
        (
            "4:memory:/job",
            {"memory/memory.limit_in_bytes": NO_LIMIT, "memory/job/memory.limit_in_bytes": GIB},
            1,
        ),
    ],
)
def test_the_lowest_limit_over_this_process_counts(monkeypatch, tmp_path, groups, files, gib):
    pretend(monkeypatch, tmp_path, groups, files)
    assert devices.total_bytes(torch.device("cpu")) == gib * GIB


def test_a_supernet_past_the_containers_limit_is_refused(job, monkeypatch, tmp_path):
    pretend(monkeypatch, tmp_path, "0::/", {"memory.max": GIB // 2})
    with pytest.raises(s4ext.S4Error, match=r"and cpu has 0\.5 GiB"):
        tiny.run(job, tmp_path / "out", "space.embed_dim=[8, 16, 2000]")

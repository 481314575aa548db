import os
import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import s4ext
from s4ext.data import cache, pool
from s4ext.data.statistics import channel_statistics, data_digest
from tests.data.image_files import write, write_images
from tests.data.parquet_files import encoded, noise

pytestmark = pytest.mark.filterwarnings("ignore:.*held out")


@pytest.fixture
def folder(tmp_path):
    write_images(tmp_path / "data", [f"{name}/{i}.png" for name in "ab" for i in range(15)])
    return tmp_path / "data"


def load(path, **options):
    """The data, and whether it had to be decoded."""
    reports = []
    data = s4ext.load_data(path, on_progress=lambda *report: reports.append(report), **options)
    return data, bool(reports)


def test_a_large_set_is_mapped_from_a_file_and_decoded_only_once(folder, own_home, monkeypatch):
    in_memory = s4ext.load_data(folder)
    assert not list(own_home.iterdir())
    monkeypatch.setattr(cache, "_MAX_BYTES_IN_MEMORY", 1000)
    with pytest.warns(s4ext.S4Warning, match=r"kept in .*\.cache/s4ext"):
        first, decoded = load(folder)
    again, decoded_again = load(folder)
    assert decoded and not decoded_again
    assert data_digest(first) == data_digest(again) == data_digest(in_memory)
    assert channel_statistics(again.train.images) == channel_statistics(in_memory.train.images)


def test_no_change_is_hidden_by_the_cache(folder, tmp_path, monkeypatch):
    def check(**options):
        expected = data_digest(s4ext.load_data(folder, **options))
        with monkeypatch.context() as patch:
            patch.setenv("S4EXT_DATA_CACHE", str(tmp_path / "cache"))
            data, decoded = load(folder, **options)
        assert decoded and data_digest(data) == expected

    for options in ({}, {"image_size": 4}, {"channels": 1}):
        check(**options)
    for file in (tmp_path / "cache").glob("*.uint8"):
        file.write_bytes(b"cut short")
    check()
    write(folder / "a/0.png", noise(1, seed=9)[0])
    check()
    (folder / "a/0.png").rename(folder / "a/z.png")
    check()
    for seed in (10, 11):
        # The second has the first one's size and time of change.
        write(folder / "a/1.png", encoded(noise(1, seed=seed)[0], "BMP"))
        os.utime(folder / "a/1.png", ns=(0, 0))
        check()


def test_one_copy_serves_every_seed_and_outlasts_a_chmod(folder, tmp_path, monkeypatch):
    expected = [data_digest(s4ext.load_data(folder, seed=seed)) for seed in range(3)]
    monkeypatch.setenv("S4EXT_DATA_CACHE", str(tmp_path / "cache"))
    first, _ = load(folder)
    for seed in range(3):
        for file in folder.rglob("*.png"):
            file.chmod(0o600 + seed)
            file.touch()
        data, decoded = load(folder, seed=seed)
        assert not decoded and data_digest(data) == expected[seed]
    write(folder / "a/new.png", noise(1, seed=9)[0])
    assert load(folder)[1] and len(list((tmp_path / "cache").glob("*.uint8"))) == 1
    assert data_digest(first) == expected[0]


@pytest.mark.parametrize("can_map", [True, False])
def test_writing_to_mapped_images_changes_that_split_alone(folder, tmp_path, monkeypatch, can_map):
    expected = s4ext.load_data(folder)
    monkeypatch.setenv("S4EXT_DATA_CACHE", str(tmp_path / "cache"))
    data = s4ext.load_data(folder)
    if not can_map:
        refusal = SimpleNamespace(MAP_PRIVATE=0, mmap=Mock(side_effect=OSError))
        monkeypatch.setattr(pool, "mmap", refusal)
    data.train.read(slice(None))[0].zero_()
    data.train[0][0].zero_()
    for name, split in data.splits.items():
        assert torch.equal(split.images, expected.splits[name].images)
        split.images.zero_()
        assert not split.read(slice(None))[0].any()
    again, decoded = load(folder)
    assert not decoded and data_digest(again) == data_digest(expected)
    assert torch.equal(pickle.loads(pickle.dumps(again.val)).images, expected.val.images)


def test_a_failure_leaves_no_images_behind(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("S4EXT_DATA_CACHE", str(tmp_path / "cache"))
    write(folder / "b/9.png", b"")
    with pytest.raises(s4ext.S4Error, match=r"9\.png is a broken image"):
        s4ext.load_data(folder)
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    with pytest.raises(s4ext.S4Error, match=r"are free\. Set S4EXT_DATA_CACHE"):
        s4ext.load_data(folder, on_progress=Mock(side_effect=AssertionError))
    assert {file.suffix for file in (tmp_path / "cache").iterdir()} <= {".lock"}


WITH_LITTLE_MEMORY = """
import os, re, resource, torch, s4ext
from s4ext.data.statistics import channel_statistics, data_digest

def work(path):
    data = s4ext.load_data(path)
    family = s4ext.ViT(image_size=64, patch_size=32, in_chans=1, num_classes=2, head_dim=8)
    space = s4ext.SearchSpace(family, embed_dim=[8], depth=[1], num_heads=[1], mlp_ratio=[1])
    supernet = s4ext.Supernet(space)
    s4ext.train(supernet, data.train, epochs=1, batch_size=256)
    evaluator = s4ext.Evaluator(supernet, backend="torch", batch_size=256)
    accuracy = evaluator.accuracy([space.largest], data.train)[0]
    data_digest(data)
    return accuracy, round(channel_statistics(data.train.images)[0][0], 2)

torch.set_num_threads(1)
work("small.npz")
used = 1024 * int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + 90 * 2**20,) * 2)
os.environ["S4EXT_DATA_CACHE"] = "cache"
print(*work("large.npz"))
# Last, since a load that fails can leave the heap grown to the limit.
del os.environ["S4EXT_DATA_CACHE"]
try:
    s4ext.load_data("large.npz")
except MemoryError:
    print("too large")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on what Linux counts as data")
def test_a_set_that_memory_cannot_hold_is_trained_on_and_scored(tmp_path):
    for name, count in (("small", 600), ("large", 32_000)):  # 125 MiB
        labels = np.arange(count) % 2
        images = np.broadcast_to((255 * labels).astype(np.uint8)[:, None, None], (count, 64, 64))
        images = images.copy()
        images[:, 0, :2] = np.arange(count, dtype=np.uint16).view(np.uint8).reshape(-1, 2)
        np.savez_compressed(tmp_path / name, images=images, labels=labels)
    command = [sys.executable, "-c", WITH_LITTLE_MEMORY]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["1.0", "0.5", "too", "large"], done.stderr

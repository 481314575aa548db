"""Errors say where a setting comes from, and a log shows progress."""

import re
import shutil
import threading
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from s4ext.cli import bars
from tests.pipeline import tiny

STORED = Path(__file__).parents[1] / "stored/format-1"


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        (
            "run tiny.yaml --data=data --set=family={name:~vit,~image_size:~8}",
            "That patch_size is the default, which family.patch_size changes",
        ),
        (
            "run tiny.yaml --data=data --set=family={name:~vit,~patch_size:~5}",
            "That image_size is the default, which family.image_size changes",
        ),
        ("run tiny.yaml --data=data --set=family.patch_size=5", "does not divide image_size 8"),
        (
            "space demo --set=family.image_size=32",
            "The preset demo sets family.patch_size, and --set overrides that",
        ),
        (
            "run paper-vit-cifar10 --data=data",
            "The preset paper-vit-cifar10 sets family.num_classes, and --set overrides that",
        ),
        (
            "train demo --out=new --set=space.embed_dim=[480]",
            "10 classes, at 28 px. The preset demo sets budget.params, and --set overrides that",
        ),
        ("run demo --set=budget.params=10", "Sizes are for the data's 10 classes, at 28 px"),
        ("search trained", "The supernet's config.yaml sets data, and --data overrides that"),
        ("evaluate trained --random=1", "config.yaml sets data, and --data overrides that"),
        ("train --start=trained --out=new", "config.yaml sets data, and --data overrides that"),
        (
            "search trained --set=budget.min_params=1k",
            "The supernet's config.yaml sets budget.params, and --set overrides that",
        ),
        ("search trained --params=few", "--params: a size must be .* not 'few'"),
    ],
)
def test_a_setting_that_the_user_did_not_write_has_its_origin(command, tmp_path, arguments, ending):
    tiny.write_job(tmp_path)
    shutil.copytree(STORED / "trained", "trained")
    status, _, err = command(*(word.replace("~", " ") for word in arguments.split()))
    assert status == 2 and re.search(f"{ending}$", err), err


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: no memory")])
def test_running_out_of_memory_is_one_plain_line(command, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr("s4ext.pipeline.preparation.open_pretrained", fail)
    status, _, err = command("space", "demo")
    assert status == 1 and re.fullmatch("error: out of memory: .*\n", err)


@pytest.mark.parametrize(
    ("seconds", "steps", "lines"), [(0.001, 1000, 0), (1, 200, 9), (1, 6000, 99)]
)
def test_a_log_gets_progress_while_a_task_runs(capsys, monkeypatch, seconds, steps, lines):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(bars, "time", SimpleNamespace(monotonic=count(0, seconds).__next__))
    with bars.Bars() as progress:
        for step in range(steps):
            progress.advance("Train", step, steps)
        first, *later = capsys.readouterr().err.splitlines()
    assert first.split() == ["Train", "begins"] and lines <= len(later) <= 1.1 * lines
    if steps == 200:
        assert later[4].split(maxsplit=1) == ["Train", "50%, about 0:01:40 left"]


def test_a_log_is_not_silent_through_one_long_call(monkeypatch):
    monkeypatch.setattr(bars, "_MOST_SECONDS_BETWEEN_LINES", 0.01)
    written = threading.Event()
    monkeypatch.setattr(bars._Log, "_write", lambda _, state: "goes on" in state and written.set())
    with bars.Bars() as progress:
        progress.advance("Measure gradient 1")
        assert written.wait(60)

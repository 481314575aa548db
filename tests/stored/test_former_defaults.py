"""Runs that were begun when training had other defaults."""

import json
import shutil
from pathlib import Path

import pytest

from s4ext.cli.options import load_config

STORED = Path(__file__).parents[1] / "stored/format-1"
# What `retrain: {recipe: deit}` stood for.
FORMER_DEIT = {"epochs": 10, "batch_size": 512, "lr": 5e-4, "warmup": 0.04, "clip_grad": 0.0}
FORMER_DEIT |= {"drop_path": 0.1, "flip": True, "min_crop_area": 0.08, "rand_augment": 9}
FORMER_DEIT |= {"mixup": 0.8, "cutmix": 1.0, "erasing": 0.25}
RESUME = ["run", "config.yaml", "--out", "unfinished", "--json"]


@pytest.fixture
def resume(command, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    journal = tmp_path / "unfinished/journal.jsonl"
    first, rest = journal.read_text().split("\n", 1)
    header = json.loads(first)
    header["config"]["retrain"] |= FORMER_DEIT
    journal.write_text(f"{json.dumps(header)}\n{rest}")
    return lambda *more: command(*RESUME, "--set", "retrain={recipe: deit}", *more)


def test_the_command_that_began_a_run_resumes_it_on_its_own_schedule(resume):
    status, out, err = resume()
    assert status == 0 and "resumes after epoch 1" in err
    assert len(json.loads(out)["training"][-1]["loss"]) == 10
    assert resume()[:2] == (0, out)


def test_a_setting_that_is_written_otherwise_is_a_change(resume):
    status, _, err = resume("--set", "train.flip=false")
    assert status == 0 and "Changed: train.flip was true and is now false." in err


def test_a_newer_run_lends_no_settings(resume, command):
    assert command("run", "config.yaml", "--out", "new", "--set", "train.flip=true")[0] == 0
    assert "train.flip was true and is now false" in command("run", "config.yaml", "--out=new")[2]


def test_a_demo_that_was_begun_on_the_native_back_end_resumes_on_it(resume, tmp_path):
    journal = tmp_path / "unfinished/journal.jsonl"
    first, rest = journal.read_text().split("\n", 1)
    header = json.loads(first)
    header["config"]["evaluate"]["backend"] = "native"
    journal.write_text(f"{json.dumps(header)}\n{rest}")
    assert "backend" not in (tmp_path / "config.yaml").read_text()
    assert resume()[0] == 0
    assert load_config("demo", []).evaluate.backend is None


@pytest.mark.parametrize(("verb", "folder"), [("run", "finished"), ("train", "trained")])
def test_a_folder_from_before_muon_keeps_adamw_until_told(command, tmp_path, verb, folder):
    shutil.copytree(STORED.with_name("format-3"), tmp_path, dirs_exist_ok=True)
    arguments = [verb, "config.yaml", "--out", folder]
    status, _, err = command(*arguments)
    assert status == 0 and "already done" in err and "Changed" not in err, err
    for is_changed in (True, False):
        err = command(*arguments, "--set=train.epochs=1")[2]
        assert ("Changed" in err) == is_changed and "optimizer" not in err
    err = command(*arguments, "--set=train.epochs=1", "--set=train.optimizer=muon")[2]
    assert 'train.optimizer was "adamw" and is now "muon"' in " ".join(err.split())

"""`pretrained` has a run that s4ext 0.1.0 began, and the supernet that it went on to train."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import s4ext
from s4ext.pipeline.files import read_header
from s4ext.pipeline.migration import migrate, with_former_defaults
from tests.stored import image_files


def meaningful(supernet):
    """The keys' bias changes no output, so its gradient is rounding, which Adam scales up."""
    state = supernet.state_dict()
    for name in state:
        if name.endswith("qkv.bias"):
            state[name] = state[name].view(-1, 3, supernet.family.head_dim)[:, ::2]
    return state


@pytest.mark.parametrize("from_checkpoint", [True, False])
def test_a_pretrained_run_of_format_1_carries_on(command, tmp_path, from_checkpoint):
    """Without the checkpoint nothing of its order is left, so it starts from a refit."""
    shutil.copytree(Path(__file__).with_name("pretrained"), tmp_path, dirs_exist_ok=True)
    image_files.write("data")
    journal, whole_path = Path("unfinished/journal.jsonl"), json.dumps(str(Path.cwd() / "weights"))
    journal.write_text(journal.read_text().replace('d": "weights"', f'd": {whole_path}'))
    if not from_checkpoint:
        Path("unfinished/supernets/1/checkpoint.safetensors").unlink()
    status, _, err = command("run", "config.yaml", "--out", "unfinished")
    assert status == 0 and ("resumes after epoch 1" in err) == from_checkpoint, err
    ours, theirs = map(s4ext.Supernet.load, ["unfinished/supernets/1", "released"])
    for network in (ours, s4ext.load_model("unfinished")):
        assert replace(network.preprocessing, levels=None) == theirs.preprocessing
    assert ours.family.refit != from_checkpoint
    if from_checkpoint:
        torch.testing.assert_close(meaningful(ours), meaningful(theirs), atol=1e-4, rtol=0)


def test_a_run_that_began_at_the_default_rate_keeps_it_for_every_layer(command, tmp_path):
    shutil.copytree(Path(__file__).with_name("pretrained"), tmp_path, dirs_exist_ok=True)
    image_files.write("data")
    journal = Path("unfinished/journal.jsonl")
    first, rest = journal.read_text().split("\n", 1)
    header = json.loads(first)
    header["config"]["pretrained"] = str(Path.cwd() / "weights")
    header["config"]["train"]["lr"] = 1e-4
    journal.write_text(f"{json.dumps(header)}\n{rest}")
    config = Path("config.yaml")
    config.write_text(config.read_text().replace(", lr: 1e-2", ""))
    for expected in ("resumes after epoch 1", "The whole run"):
        status, _, err = command("run", "config.yaml", "--out", "unfinished")
        assert status == 0 and expected in err and "Changed" not in err, err


def test_so_does_a_run_of_format_2_also_once_it_is_migrated(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("format-2") / "finished", tmp_path / "run")
    former = {"optimizer": "adamw", "relative_lr": False}
    for _ in range(2):
        settings = with_former_defaults({}, read_header(run / "journal.jsonl"), None)
        from_scratch = {"retrain": former | {"finetune": False}, "explore": {"warm_start": False}}
        assert settings == {"train": former} | from_scratch
        migrate(run)
    newer = read_header(Path(__file__).with_name("format-3") / "finished/journal.jsonl")
    assert with_former_defaults({}, newer, None)["train"] == {"optimizer": "adamw"}

"""What each format version wrote still opens, and what a later one may write is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import s4ext
from s4ext.config import schema as config
from s4ext.pipeline import files, store, training
from s4ext.supernet import storage
from tests.pipeline import tiny
from tests.stored import make

VERSIONS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def s4ext_command(request, command, tmp_path):
    """Runs in a copy of one version's folder."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return command


def read(path):
    return json.loads(Path(path).read_text())


def test_the_newest_version_has_a_folder():
    formats = [module.FORMAT for module in (store, config, storage)] + [training.CHECKPOINT_FORMAT]
    newest = max(*formats, files.JOURNAL_FORMAT, files.RESULT_FORMAT, files.TRAINING_FORMAT)
    assert {folder.name for folder in VERSIONS} == {f"format-{n + 1}" for n in range(newest)}


def test_the_networks_give_the_logits_that_they_gave(s4ext_command):
    torch.testing.assert_close(make.logits(), read("logits.json"), atol=1e-4, rtol=0)
    exported = s4ext.load_model("exported")(s4ext.load_data("data.npz").test.images)
    torch.testing.assert_close(exported.tolist(), read("logits.json")["model"], atol=1e-4, rtol=0)


def test_a_finished_run_is_read_scored_and_reported(s4ext_command):
    result = read("finished/result.json")
    status, out, _ = s4ext_command("run", "finished/config.yaml", "--out", "finished", "--json")
    assert status == 0 and json.loads(out) == result
    assert f"{result['best']['params']:,}" in Path("finished/report.html").read_text()

    arguments = ["--subnets", "finished/result.json", "--set", "evaluate.dtype=fp32", "--json"]
    status, out, err = s4ext_command("evaluate", "finished", *arguments)
    assert status == 0 and "warning" not in err
    assert json.loads(out)["subnets"][0]["accuracy"] == result["best"]["inherited_accuracy"]
    assert s4ext_command("search", "trained")[0] == 0
    status, out, err = s4ext_command("evaluate", "finished", "--json")
    assert "no record" not in err and json.loads(out)["images"] == result["images"]["test"]


def test_an_unfinished_run_carries_on_from_its_checkpoint(s4ext_command):
    assert s4ext_command("report", "unfinished")[0] == 0
    status, out, err = s4ext_command("run", "config.yaml", "--out", "unfinished", "--json")
    result, expected = json.loads(out), read("finished/result.json")
    assert status == 0 and "resumes after epoch 1" in err
    assert result["best"]["subnet"] == expected["best"]["subnet"]
    losses = result["training"][-1]["loss"]
    assert losses == pytest.approx(expected["training"][-1]["loss"], abs=1e-3)


@pytest.mark.parametrize(
    ("spoil", "message"), [("newer", "has format 99"), ("cut", "is damaged: delete it")]
)
def test_a_checkpoint_that_cannot_be_read_is_named_and_kept(s4ext_command, spoil, message):
    (path,) = Path("unfinished").rglob("checkpoint.safetensors")
    if spoil == "newer":
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["s4ext"]) | {"format": 99}
        save_file(load_file(path), path, {"s4ext": json.dumps(header)})
    else:
        path.write_bytes(path.read_bytes()[:-9])
    before = path.read_bytes()
    status, _, err = s4ext_command("run", "config.yaml", "--out", "unfinished")
    assert status == 2 and f"{path} {message}" in err
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("folder", "task"), [("exploring", "Train supernet 2"), ("retraining", "Fine-tune the winner")]
)
def test_a_run_of_format_2_that_moved_and_started_warm_carries_on(command, tmp_path, folder, task):
    shutil.copytree(Path(__file__).with_name("warm-start"), tmp_path, dirs_exist_ok=True)
    status, out, err = command("run", "config.yaml", "--out", folder, "--json")
    said = " ".join(err.split())
    assert status == 0 and f"{task} resumes after epoch 1" in said and "Changed" not in said
    result, expected = json.loads(out), read("finished/result.json")
    for key in ("space", "reached", "backtracks", "stop_reason", "warnings"):
        assert result[key] == expected[key]
    assert result["best"]["subnet"] == expected["best"]["subnet"]
    for ours, theirs in zip(result["training"], expected["training"], strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-3)


def test_an_older_run_is_reused_after_a_change_and_kept_whole(s4ext_command):
    before = tiny.contents(Path("finished"))
    arguments = ["run", "config.yaml", "--out=finished"]
    status, _, err = s4ext_command(*arguments, "--set=retrain.lr=0.02")
    assert status == 0 and err.count("already done") == 3 and "Retrain the winner   begins" in err
    kept = tiny.contents(Path("finished/earlier/1"))
    for name in before.keys() - {"config.yaml", "journal.jsonl"}:
        assert name.startswith("store") or kept[name] == before[name]
    assert s4ext_command("report", "finished/earlier/1")[0] == 0
    assert s4ext_command(*arguments)[2].count("already done") == 4

"""A changed setting redoes only what depends on it, and loses nothing."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import TensorDataset

import s4ext
from s4ext.config.reading import read_settings
from s4ext.pipeline.store import Store
from s4ext.pipeline.training import read_checkpoint
from tests.pipeline import tiny
from tests.pipeline.test_job import accuracy

RETRAIN = "Retrain the winner"


def shown(folder):
    """The networks that a folder shows as its own."""
    files = tiny.contents(folder).items()
    hidden = ("store", "earlier")
    return {k: v for k, v in files if k.endswith(".safetensors") and not k.startswith(hidden)}


@pytest.mark.parametrize(
    ("change", "redone", "kept"),
    [
        ("retrain.lr=5e-3", RETRAIN, ["Train supernet 1", "Train supernet 2", "Explore", "Search"]),
        ("search.generations=1", "Search", ["Train supernet 1", "Train supernet 2", "Explore"]),
        ("budget.params=4k", "Measure gradient 1", ["Train supernet 1"]),
        ("train.epochs=1", "Train supernet 1", []),
    ],
)
def test_a_changed_run_ends_as_a_new_one_would_and_keeps_the_earlier(
    job, finished, copied, tmp_path, change, redone, kept
):
    result = tiny.run(job, copied, change, progress=(heard := tiny.Listener()))
    assert redone in heard.tasks and not heard.tasks & set(kept)
    assert {f"{task} already done" for task in kept} <= set(heard.lines)
    assert heard.lines[0].startswith(f"Changed: {change.partition('=')[0]} was ")
    assert tiny.untimed(result) == tiny.untimed(tiny.run(job, tmp_path / "new", change))
    assert shown(copied) == shown(tmp_path / "new")
    assert (copied / "config.yaml").read_text() == (tmp_path / "new/config.yaml").read_text()
    before = tiny.contents(finished[0]).items()
    assert tiny.contents(copied / "earlier/1") == {k: v for k, v in before if "store/" not in k}

    back = tiny.run(job, copied, progress=(heard := tiny.Listener()))
    assert tiny.untimed(back) == tiny.untimed(finished[1]) and not heard.trained
    assert shown(copied / "earlier/2") == shown(tmp_path / "new")


def test_other_images_reuse_nothing(copied, tmp_path):
    other, heard = tiny.write_job(tmp_path / "other", seed=1), tiny.InterruptAt("Search", 0)
    with pytest.raises(KeyboardInterrupt):
        tiny.run(other, copied, progress=heard)
    assert "the images or labels have changed" in heard.lines[0]
    assert not any("already done" in line for line in heard.lines)
    assert s4ext.load_model(copied / "earlier/1")
    with pytest.raises(s4ext.S4Error, match=r"no final model yet.*Earlier ones are in"):
        s4ext.load_model(copied)


def test_an_earlier_run_that_is_moved_back_costs_no_other_its_place(job, copied):
    for rate in ("5e-3", "4e-3"):
        tiny.run(job, copied, f"retrain.lr={rate}")
    second = tiny.contents(copied / "earlier/2")
    for name in ("journal.jsonl", "result.json", "model.safetensors"):
        (copied / "earlier/1" / name).replace(copied / name)
    tiny.run(job, copied, "retrain.lr=4e-3")
    tiny.run(job, copied)
    assert tiny.contents(copied / "earlier/2") == second


@pytest.mark.parametrize("is_undone", [False, True])
def test_a_kill_while_the_earlier_run_is_set_aside_loses_nothing(
    job, finished, tmp_path, monkeypatch, is_undone
):
    change, rename, left = "search.racing=false", os.replace, 0

    def dying(*paths):
        nonlocal left
        if (left := left - 1) == 0:
            raise KeyboardInterrupt
        rename(*paths)

    monkeypatch.setattr(os, "replace", dying)
    for moment in range(1, 8):
        out, left = shutil.copytree(finished[0], tmp_path / str(moment)), moment
        with pytest.raises(KeyboardInterrupt):
            tiny.run(job, out, change)
        if is_undone:
            assert tiny.untimed(tiny.run(job, out)) == tiny.untimed(finished[1])
        with pytest.raises(KeyboardInterrupt):
            tiny.run(job, out, change, progress=tiny.InterruptAt("Search", 0))
        assert shown(out / "earlier/1") == shown(finished[0])
        assert (out / "earlier/1/result.json").exists() and not (out / "result.json").exists()


def test_a_disk_without_hard_links_gets_copies(job, finished, copied, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    (copied / "model.safetensors").unlink()
    tiny.run(job, copied)
    assert shown(copied) == shown(finished[0])


def test_the_validation_curve_is_that_of_the_weights_after_each_epoch(job, finished, tmp_path):
    *supernets, final = finished[1]["training"]
    with pytest.raises(KeyboardInterrupt):
        tiny.run(job, tmp_path, progress=tiny.InterruptAt(RETRAIN, 7))
    state, _ = read_checkpoint(tiny.checkpoint(tmp_path))
    model, val = s4ext.load_model(finished[0]), s4ext.load_data(job / "data").val
    assert final["validation"][-1] == accuracy(model, val) and len(final["validation"]) == 4
    model.load_state_dict({name: state[f"network/{name}"] for name in model.state_dict()})
    assert final["validation"][0] == accuracy(model, val) != final["validation"][-1]
    assert all(each["validation"] is None for each in supernets)


def test_python_takes_a_file_a_dict_and_datasets(job, finished, copied):
    assert s4ext.run(job / "tiny.yaml", data=job / "data", out=copied) == finished[1]
    assert (copied / "report.html").exists()
    splits = s4ext.load_data(job / "data").splits
    data = {name: TensorDataset(split.images, split.labels) for name, split in splits.items()}
    result = s4ext.run(read_settings(str(job / "tiny.yaml")), data=data, out=copied)
    assert result == json.loads((copied / "result.json").read_text())
    assert result["class_names"] == ["0", "1", "2"] and result["best"] == finished[1]["best"]


@pytest.mark.parametrize(
    ("config", "message"), [({}, "pass out"), (3, "not int"), ("small-swim", "small-swin")]
)
def test_python_names_a_mistake(config, message):
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.run(config)


def test_train_resumes_and_keeps_the_weights_of_earlier_settings(
    job, finished, command, monkeypatch, tmp_path
):
    def interrupt(_, task, done=0, total=None):
        if done == 9:
            raise KeyboardInterrupt

    arguments = ["train", job / "tiny.yaml", "--data", job / "data", "--out=S"]
    with monkeypatch.context() as patch:
        patch.setattr("s4ext.cli.bars.Bars.advance", interrupt)
        assert command(*arguments)[0] == 130
    assert "resumes after epoch 1" in command(*arguments)[2]
    assert "already done" in command(*arguments)[2]
    assert "train.epochs was 2 and is now 1" in command(*arguments, "--set=train.epochs=1")[2]
    now, earlier = (s4ext.Supernet.load(name).state_dict() for name in ("S", "S/earlier/1"))
    whole = s4ext.Supernet.load(finished[0] / "supernets/1").state_dict()
    torch.testing.assert_close(earlier, whole, atol=0, rtol=0)
    assert not torch.equal(now["head.weight"], whole["head.weight"])

    before = tiny.contents(tmp_path)
    assert "a folder of 's4ext train'" in command("run", *arguments[1:])[2]
    assert "would be replaced" in command("train", "--start=S", "--out=S")[2]
    assert tiny.contents(tmp_path) == before


def test_a_subnet_that_trains_to_chance_fails_and_is_kept(job, command, tmp_path):
    # A given one, since some random networks do tell these colours apart.
    subnet = {"embed_dim": 8, "depth": 1, "num_heads": 1, "mlp_ratio": 1}
    (tmp_path / "subnet.json").write_text(json.dumps(subnet))
    arguments = ["--subnet", tmp_path / "subnet.json", "--set=retrain={epochs: 1, lr: 1e-12}"]
    status, _, err = command(
        "train", job / "tiny.yaml", "--data", job / "data", *arguments, "--out=M"
    )
    assert status == 2 and "no better than chance" in err
    with pytest.warns(s4ext.S4Warning, match="no better than chance"):
        assert s4ext.load_model("M")


def test_search_finds_a_runs_own_search_in_its_store(finished, copied, command):
    settings = "search={generations: 2, population: 8, parents: 2}", "evaluate.dtype=fp32"
    _, out, err = command("search", copied, *(f"--set={each}" for each in settings), "--json")
    assert "already done" in err and json.loads(out)["history"] == finished[1]["search"]["history"]


def test_those_who_share_a_store_do_a_stage_once(tmp_path):
    done = []

    def ask(number):
        def compute(_):
            done.append(number)
            time.sleep(0.05)
            return {"by": number}

        return Store(tmp_path, tiny.Listener()).stage("kind", {"a": 1}, compute).record["by"]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(ask, range(3))) == done * 3

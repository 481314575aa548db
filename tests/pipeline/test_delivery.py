"""Which weights a run delivers, and when it has failed."""

import json
import shutil

import numpy as np
import pytest
import torch

import s4ext
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.stages import Validated
from tests.data.parquet_files import noise, write_split
from tests.pipeline import tiny
from tests.pipeline.test_job import accuracy, searched_supernet
from tests.report.pages import part, report, text

QUICK = ("explore.iterations=0", "search={generations: 1, population: 4}")
SPOILT = (*QUICK, "train.epochs=6", "retrain={epochs: 1, lr: 1e-12, finetune: false}")


def test_retrained_weights_that_do_better_are_delivered(job, finished):
    folder, result = finished
    best, val = result["best"], s4ext.load_data(job / "data").val
    scores = {name: own["score"] for name, own in best["validation"].items()}
    assert scores["retrained"] == accuracy(s4ext.load_model(folder), val) >= scores["inherited"]
    assert (best["weights"], result["failure"]) == ("retrained", None)
    assert not (folder / "retrained").exists()


def test_inherited_weights_replace_a_failed_retraining_which_is_kept(job, tmp_path):
    class NoTraining(Progress):
        def advance(self, task, done=0, total=None):
            assert "rain" not in task

    result, data = tiny.run(job, tmp_path, *SPOILT), s4ext.load_data(job / "data")
    best, model = result["best"], s4ext.load_model(tmp_path)
    inherited = searched_supernet(tmp_path).extract(model.subnet)
    torch.testing.assert_close(model.state_dict(), inherited.state_dict(), atol=0, rtol=0)
    assert (best["weights"], result["failure"]) == ("inherited", None)
    assert best["test_accuracy"] == accuracy(model, data.test) > 0.7
    kept = s4ext.load_model(tmp_path / "retrained")
    assert best["validation"]["retrained"]["accuracy"] == accuracy(kept, data.val) < 0.5
    assert "has the inherited weights" in text(part(report(tmp_path), "weights"))

    # As a kill leaves the folder, or as format 2 had it before the choice.
    (tmp_path / "report.html").unlink()
    whole, path = tiny.contents(tmp_path), tmp_path / "model.safetensors"
    for cut in (
        lambda: None,
        path.unlink,
        lambda: (tmp_path / "retrained" / path.name).replace(path),
    ):
        cut()
        (tmp_path / "result.json").unlink()
        again = tiny.run(job, tmp_path, *SPOILT, progress=NoTraining())
        assert tiny.untimed(again) == tiny.untimed(result)
        assert tiny.contents(tmp_path) | {"result.json": b""} == whole | {"result.json": b""}


def test_a_file_of_the_users_is_not_replaced_by_the_retrained_weights(job, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tiny.run(job, tmp_path, *SPOILT, progress=tiny.InterruptAt("Search", 0))
    (tmp_path / "retrained").mkdir()
    (tmp_path / "retrained/model.safetensors").write_text("mine")
    with pytest.raises(s4ext.S4Error, match="is not from this run"):
        tiny.run(job, tmp_path, *SPOILT)
    assert (tmp_path / "retrained/model.safetensors").read_text() == "mine"


def test_weights_that_only_guess_do_not_win_by_the_commonest_class():
    def validated(correct):
        found = s4ext.ClassAccuracy(np.array([correct]), np.array([900, 100]))
        return Validated(found.accuracy[0], found)

    guessing, learnt = validated([900, 0]), validated([820, 70])
    assert not guessing.beats(learnt) and learnt.beats(guessing)
    assert not learnt.beats(learnt)


def test_labels_that_fit_no_image_fail_the_run_every_time_and_lose_nothing(command, tmp_path):
    for seed, (split, count) in enumerate(tiny.IMAGES.items()):
        labels = np.arange(count) % 3
        write_split(tmp_path / f"data/{split}.parquet", noise(count, seed=seed), labels, "abc")
    (tmp_path / "tiny.yaml").write_text(tiny.CONFIG)
    arguments = ["run", "tiny.yaml", "--data=data", "--out=out", *(f"--set={s}" for s in QUICK)]
    status, out, err = command(*arguments, "--json")
    assert status == 2 and "error: the final model is no better than chance" in err
    assert json.loads(out)["failure"] in err
    with pytest.warns(s4ext.S4Warning, match="no better than chance"):
        assert s4ext.load_model("out")
    status, _, err = command("export", "out", "--format=safetensors")
    assert status == 0 and "warning: the run in out failed" in err
    assert "no better than chance" in text(report(tmp_path / "out").find(".//h1"))
    status, _, err = command(*arguments)
    assert status == 2 and "already done" in err and "Check that the labels" in err


def test_the_test_split_does_not_decide_whether_a_run_fails(job, tmp_path):
    shutil.copytree(job, tmp_path / "job")
    unrelated = noise(90, seed=9) // 2, np.arange(90) % 3
    write_split(tmp_path / "job/data/val.parquet", *unrelated, tiny.CLASS_NAMES)
    result = tiny.run(tmp_path / "job", tmp_path / "out", *QUICK, "train.epochs=6")
    assert result["best"]["test_accuracy"] > 0.6 and "no better than chance" in result["failure"]

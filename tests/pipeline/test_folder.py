import json
import os
import shutil

import pytest
import torch
from filelock import FileLock

import s4ext
from s4ext.pipeline.files import write_whole
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.training import read_checkpoint
from s4ext.supernet.storage import save_tensors
from tests.pipeline import tiny
from tests.pipeline.tiny import InterruptAt, journal_keys
from tests.targets import needs_gpu


def assert_refused_untouched(folder, message, run):
    before = tiny.contents(folder)
    with pytest.raises(s4ext.S4Error, match=message):
        run()
    assert tiny.contents(folder) == before


def test_a_run_interrupted_in_every_stage_ends_the_same_and_repeats_no_work(
    job, finished, tmp_path
):
    points = [
        ("Train supernet 1", 3),
        ("Measure gradient 1", 0),
        ("Train supernet 2", 7),
        ("Search", 1),
        ("Retrain the winner", 5),
    ]
    for point in points:
        with pytest.raises(KeyboardInterrupt):
            tiny.run(job, tmp_path, progress=InterruptAt(*point))
        with (tmp_path / "journal.jsonl").open("a") as file:
            file.write('{"kind":"scores","key":"torn')
    with pytest.raises(s4ext.S4Error, match="no final model yet"):
        s4ext.load_model(tmp_path)
    assert tiny.untimed(tiny.run(job, tmp_path)) == tiny.untimed(finished[1])
    assert journal_keys(tmp_path) == journal_keys(finished[0])


def test_a_finished_run_is_returned_as_it_is_even_if_the_data_moved(
    job, finished, copied, tmp_path
):
    moved = shutil.copytree(job, tmp_path / "moved")
    assert tiny.run(moved, copied, "budget.params=4_500") == finished[1]
    assert tiny.contents(copied) == tiny.contents(finished[0])


def test_reused_work_still_counts_in_the_timings(job, finished, copied):
    for path in copied.glob("store/*/*/record.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"seconds": 1000}))
    (copied / "result.json").unlink()
    timings, supernets = tiny.run(job, copied)["timings"], len(finished[1]["training"]) - 1
    # Two sets of weights are scored on two splits, and inherited ones that win are extracted.
    tests = 4 + (finished[1]["best"]["weights"] == "inherited")
    stages = [timing["seconds"] // 1000 for timing in timings.values()]
    assert stages == [0, supernets, 1, 1, 1, tests]
    assert sum(timing["share"] for timing in timings.values()) == pytest.approx(1)


def test_the_epochs_before_a_cut_count_in_the_timings(job, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tiny.run(job, tmp_path, progress=InterruptAt("Retrain the winner", 14))
    state, header = read_checkpoint(path := tiny.checkpoint(tmp_path))
    epochs = [epoch | {"seconds": 1000} for epoch in header["epochs"]]
    save_tensors(state, path, header | {"epochs": epochs})
    assert tiny.run(job, tmp_path)["timings"]["retrain"]["seconds"] // 1000 == 2
    assert tiny.journal(tmp_path, "training")[-1]["seconds"] // 1000 == 2 and not path.exists()


def test_a_resumed_run_keeps_the_type_that_it_began_scoring_in(job, tmp_path, monkeypatch):
    fastest = "s4ext.ops.library.fastest_dtype"
    monkeypatch.setattr(fastest, lambda _: torch.bfloat16)
    with pytest.raises(KeyboardInterrupt):
        tiny.run(job, tmp_path, "evaluate.dtype=auto", progress=InterruptAt("Search", 0))
    monkeypatch.setattr(fastest, lambda _: torch.float32)
    tiny.run(job, tmp_path, "evaluate.dtype=auto")
    *inherited, _, _ = tiny.journal(tmp_path, "scores")
    assert {record["dtype"] for record in inherited} == {"bfloat16"}


@needs_gpu
def test_a_run_on_a_gpu_resumes_within_a_training(job, tmp_path):
    whole = tiny.run(job, tmp_path / "whole", "device=cuda", "train.precision=fp32")
    cut = InterruptAt("Train supernet 1", 9)
    with pytest.raises(KeyboardInterrupt):
        tiny.run(job, tmp_path / "cut", "device=cuda", "train.precision=fp32", progress=cut)
    resumed = tiny.run(job, tmp_path / "cut", "device=cuda", "train.precision=fp32")
    assert resumed["training"][0]["loss"] == pytest.approx(whole["training"][0]["loss"], abs=1e-3)


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_deleted_model_comes_back_from_the_store_or_is_trained_again(
    job, finished, copied, is_stored
):
    (copied / "model.safetensors").unlink()
    if not is_stored:
        shutil.rmtree(copied / "store/model")
    result = tiny.run(job, copied, progress=(heard := tiny.Listener()))
    assert tiny.untimed(result) == tiny.untimed(finished[1]) and s4ext.load_model(copied)
    assert heard.trained == ([] if is_stored else ["Retrain the winner"])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("supernets/1/*", "is not from this run"), ("store/model/*/model.*", "has changed since")],
)
def test_weights_that_the_user_replaced_are_neither_used_nor_overwritten(
    job, copied, pattern, message
):
    (copied / "result.json").unlink()
    shutil.copy(copied / "supernets/2/supernet.safetensors", next(copied.glob(pattern)))
    assert_refused_untouched(copied, message, lambda: tiny.run(job, copied))


def test_a_model_that_the_user_saved_in_the_folder_is_not_overwritten(job, finished, tmp_path):
    class SavesItsOwn(Progress):
        def advance(self, task, done=0, total=None):
            if task == "Retrain the winner":
                (tmp_path / "model.safetensors").write_text("mine")

    with pytest.raises(s4ext.S4Error, match="is not from this run"):
        tiny.run(job, tmp_path, progress=SavesItsOwn())
    assert_refused_untouched(tmp_path, "is not from this run", lambda: tiny.run(job, tmp_path))
    assert (tmp_path / "model.safetensors").read_text() == "mine"
    (tmp_path / "model.safetensors").unlink()
    assert tiny.untimed(tiny.run(job, tmp_path)) == tiny.untimed(finished[1])


def test_a_deleted_models_result_does_not_pass_for_the_next_ones(job, copied):
    (copied / "model.safetensors").unlink()
    with pytest.raises(KeyboardInterrupt):
        tiny.run(job, copied, progress=InterruptAt("Test the final model", 0))
    assert not (copied / "result.json").exists()


@pytest.mark.parametrize("name", ["notes.txt", "config.yaml", "journal.jsonl"])
def test_someone_elses_folder_is_left_alone(job, tmp_path, name):
    (tmp_path / name).write_text('{"format": 1}\n')
    assert_refused_untouched(tmp_path, f"such as {name}", lambda: tiny.run(job, tmp_path))
    assert os.listdir(tmp_path) == [name]


def test_a_file_is_no_folder(job, tmp_path):
    (tmp_path / "file").write_text("mine")
    for out, message in [("file", "takes a folder"), ("file/run", "pass another --out")]:
        with pytest.raises(s4ext.S4Error, match=message):
            tiny.run(job, tmp_path / out)


def test_the_folder_is_locked_for_as_long_as_a_run_uses_it(job, tmp_path):
    class SecondRun(Progress):
        def explored(self, number, iteration):
            tiny.run(job, tmp_path)

    with pytest.raises(s4ext.S4Error, match="another s4ext process"):
        tiny.run(job, tmp_path, progress=SecondRun())
    with FileLock(tmp_path / ".s4ext.lock", timeout=0) as lock:
        assert lock.is_locked


@pytest.mark.parametrize("name", ["journal.jsonl", "result.json"])
def test_a_newer_format_is_refused_by_name(job, copied, name):
    path = copied / name
    path.write_text(path.read_text().replace('"format": ', '"format": 9', 1))
    assert_refused_untouched(copied, f"{name} has format 9", lambda: tiny.run(job, copied))


def test_a_damaged_journal_line_is_named(job, copied):
    path = copied / "journal.jsonl"
    path.write_text(path.read_text().replace('{"kind":"epoch"', "{", 1))
    assert_refused_untouched(copied, "line 2 is damaged", lambda: tiny.run(job, copied))


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    write_whole(tmp_path / "result.json", "old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_whole(tmp_path / "result.json", "new")
    assert tiny.contents(tmp_path) == {"result.json": b"old"}

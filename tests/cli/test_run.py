import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from tests.pipeline import tiny


def test_results_go_to_standard_output_and_progress_to_standard_error(command, tmp_path):
    tiny.write_job(tmp_path)
    arguments = ["run", "tiny.yaml", "--data", "data", "--out", "[bold]:smile:", "--seed", 3]
    status, out, err = command(*arguments, "--json")
    result = json.loads(out)
    assert status == 0 and result == json.loads(
        (tmp_path / "[bold]:smile:/result.json").read_text()
    )
    assert re.search(r"Train supernet 1 .* 100%", err) and "Space 1: " in err
    assert "seed: 3" in (tmp_path / "[bold]:smile:/config.yaml").read_text()

    status, out, err = command(*arguments)
    retrain = result["timings"]["retrain"]
    assert status == 0 and "already done" in err and "Train" not in err
    assert re.search(rf"Test accuracy +{result['best']['test_accuracy']:.0%} ±\d ", out)
    assert re.search(rf"Retrain +{retrain['seconds']:.1f} +{retrain['share']:.0%}", out)
    assert "s4ext.load_model('[bold]:smile:')" in out


def test_with_no_config_the_demo_runs(command, tmp_path):
    shorter = [
        "explore.iterations=0",
        "space={embed_dim: [16, 24], depth: 1, num_heads: 1, mlp_ratio: 1}",
        "train.epochs=1",
        "retrain.epochs=2",
    ]
    status, out, _ = command("run", *(f"--set={override}" for override in shorter))
    result = json.loads((tmp_path / "runs/demo/result.json").read_text())
    assert status == 0 and "native-cpu" in out
    assert result["images"]["test"] == 2000 and result["best"]["test_accuracy"] > 0.4


def test_real_images_run(command, reference_data, tmp_path):
    for split, rows in [("train", 2000), ("test", 500)]:
        table = pq.read_table(reference_data / f"cifar10-jpeg/{split}.parquet")
        pq.write_table(table.slice(0, rows), tmp_path / f"{split}.parquet")
    (tmp_path / "tiny.yaml").write_text(tiny.CONFIG)
    overrides = ["--set", "explore.iterations=0", "--set", "budget.params=10k"]
    status, out, _ = command("run", "tiny.yaml", "--data", tmp_path, "--json", *overrides)
    result = json.loads(out)
    train, val, test = (result["images"][split] for split in ("train", "val", "test"))
    assert (status, train + val, test) == (0, 2000, 500) and 160 < val < 240
    assert result["best"]["test_accuracy"] > 0.18


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["[/oops].yaml"], "[/oops].yaml is neither a file nor a preset: 's4ext presets' lists"),
        (["small-swim"], "did you mean small-swin?"),
        (["."], "images go in --data"),
        (["--data", "[red]nowhere"], "[red]nowhere does not exist"),
        (["--set", "data=null"], "pass --data"),
        (["--set", "train.epoch=1"], "did you mean train.epochs?"),
        (["--set", "budget.params=20k"], "nearest legal shift"),
        (["--seed", "-1"], "seed must be greater than or equal to 0"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(command, tmp_path, arguments, message):
    status, out, err = command("run", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ") and message in err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("failure", "expected", "message"),
    [
        (KeyboardInterrupt(), 130, "the same command resumes"),
        (OSError(28, "No space left on device"), 1, "No space left"),
        (torch.OutOfMemoryError(), 2, "batches of 128: free it"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), 2, "lower train.batch_size"),
    ],
)
def test_an_interruption_or_a_full_device_ends_cleanly(
    command, monkeypatch, failure, expected, message
):
    def fail(*_, **__):
        raise failure

    monkeypatch.setattr("s4ext.pipeline.training.training", fail)
    status, _, err = command("run")
    assert status == expected and message in err and "100%" not in err


def test_a_result_with_no_accuracy_by_class_is_still_summed_up(command, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path, dirs_exist_ok=True)
    status, out, _ = command("run", "finished/config.yaml", "--out", "finished")
    assert status == 0 and re.search(r"Test accuracy +75% ±12", out) and "Balanced" not in out
    Path("finished/result.json").unlink()
    status, out, err = command("run", "finished/config.yaml", "--out", "finished")
    assert status == 0 and "Balanced" in out and "Retrain the winner   already done" in err

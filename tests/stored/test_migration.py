"""Runs of format 1 keep their central squares, and the images that they held out."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import s4ext
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.saved import open_supernet
from tests.stored import image_files

STORED = Path(__file__).with_name("image-files")
RELEASED = json.loads((STORED / "released.json").read_text())
TRAINED = set(RELEASED["train"])
# The release let copies fall on both sides.
HELD = {name: set(RELEASED[name]) - TRAINED for name in ("val", "test")}
BRIEF = "--set=train.epochs=1"

pytestmark = pytest.mark.filterwarnings("ignore::s4ext.S4Warning")


@pytest.fixture(autouse=True)
def stored(command, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    image_files.write("data")


def images_of(split):
    return {image.numpy().tobytes().hex() for image in split.images}


def splits_for(folder, source="data"):
    data = open_supernet(Path(folder), None).images_to_score(source, "val", Progress())
    return {name: images_of(split) for name, split in data.splits.items()}


def assert_keeps_the_sides(splits):
    assert splits["train"] >= TRAINED and not TRAINED & (splits["val"] | splits["test"])
    assert all(splits[name] >= own for name, own in HELD.items())


def test_a_model_crops_the_centre_also_once_saved_again_or_exported():
    wide = torch.tensor(np.asarray(image_files.picture(2, 2))).permute(2, 0, 1)[None]
    files = s4ext.export_model(s4ext.load_model("finished"), "new", ["safetensors", "pt2"])
    for model in (
        *map(s4ext.load_model, ["finished", "new"]),
        torch.export.load(files["pt2"]).module(),
    ):
        torch.testing.assert_close(model(wide).tolist(), RELEASED["logits"], atol=1e-4, rtol=0)


def test_python_scores_a_stored_supernet_on_central_squares():
    supernet = s4ext.Supernet.load("trained")
    split = s4ext.load_data("data", image_size=4).train
    refitted = images_of(s4ext.data.as_source(split, preprocessing=supernet.preprocessing))
    # The release did not find the one file that has no ending.
    assert len(refitted - TRAINED - HELD["val"] - HELD["test"]) == 1
    assert not refitted & images_of(split)


@pytest.mark.parametrize("folder", ["finished", "unfinished"])
def test_a_run_resumes_and_then_outlasts_a_change_of_the_data(command, folder):
    expected = json.loads(Path("finished/result.json").read_text())
    _, out, err = command("run", f"{folder}/config.yaml", "--out", folder, "--json")
    result = json.loads(out)
    assert ("resumes after epoch 1" in err) == (folder == "unfinished")
    assert result["images"] == expected["images"]
    assert result["training"][0]["loss"][0] == expected["training"][0]["loss"][0]
    ours, theirs = (s4ext.load_model(each).preprocessing for each in (folder, "finished"))
    assert (ours.geometry.mode, ours.mean) == ("square", theirs.mean)
    image_files.write("data", range(90, 120))
    assert_keeps_the_sides(splits_for(folder))


@pytest.mark.parametrize("folder", ["finished", "finished/supernets/1", "trained"])
def test_a_supernet_is_scored_on_what_it_held_out(folder):
    assert splits_for(folder) == {"train": TRAINED, **HELD}


@pytest.mark.parametrize("changed", ["data", "other"])
def test_training_goes_on_with_more_images(command, changed):
    if changed == "data":
        assert command("evaluate", "trained", "--random=1")[0] == 0
    image_files.write(changed, range(120))
    status, _, err = command("train", "--start=trained", "--data", changed, "--out=more", BRIEF)
    assert status == 0, err
    assert_keeps_the_sides(splits := splits_for("more", changed))
    assert len(splits["train"]) > len(TRAINED)


def test_data_that_changed_before_the_list_was_made_needs_its_own_split(command):
    image_files.write("data", [100])
    for arguments in (["search", "trained"], ["train", "--start=trained", "--out=more"]):
        status, _, err = command(*arguments)
        assert status == 2 and "does not list the images" in " ".join(err.split())
    Path("sorted").mkdir()
    Path("data").rename("sorted/train")
    image_files.write("sorted/val", [0, 1, 200, 201, 202])
    splits = splits_for("trained", "sorted")
    assert splits.keys() == {"train", "val"} and len(splits["val"]) == 3


def test_a_supernet_without_its_record_gets_the_splits_of_that_seed():
    Path("trained/training.json").unlink()
    with pytest.warns(s4ext.S4Warning, match="may have trained on"):
        Path("data/b/7").unlink()
        assert splits_for("trained") == {"train": TRAINED, **HELD}


def test_in_python_a_network_is_scored_only_on_what_it_held_out():
    model = s4ext.load_model("finished")
    evaluator = s4ext.Evaluator(model)
    with pytest.raises(s4ext.S4Error, match="held out other images"):
        evaluator.accuracy(model.subnet, s4ext.load_data("data").val)
    data = s4ext.load_data("data", preprocessing=model.preprocessing, seed=3)
    assert_keeps_the_sides({name: images_of(split) for name, split in data.splits.items()})
    assert evaluator.correct(model.subnet, data.val).shape == (1, len(data.val))

import csv
import io
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import s4ext
from s4ext import prediction
from s4ext.data.target import Target

NAMES = ["cat", "=1+1", "-1", 'a, "b"']
STORED = Path(__file__).parents[1] / "stored/format-2"


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    family = s4ext.ViT(num_classes=4, image_size=8, patch_size=4, head_dim=4)
    preprocessing = s4ext.Preprocessing(8, [0.4] * 3, [0.2] * 3, s4ext.Geometry("center", 0.8))
    model = s4ext.Model(family, s4ext.Subnet(8, 1, 1, 1), preprocessing, NAMES).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    model.save(tmp_path / "model")
    return model


def photos(*names):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(20, 30, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(name, "png")
    return list(names)


def test_probabilities_are_the_models_on_torchvisions_input(command, model):
    names = photos("one.png", "more/a/1.png", "more/b")
    status, out, err = command("predict", "model", "one.png", "more", "--json", "--top", 9)
    assert (status, err) == (0, "")
    steps = [transforms.Resize(10, Image.BICUBIC), transforms.CenterCrop(8), transforms.ToTensor()]
    for name, found in zip(names, json.loads(out)["predictions"], strict=True):
        inputs = (transforms.Compose(steps)(Image.open(name)) - 0.4) / 0.2
        expected = sorted(zip(model(inputs[None]).softmax(1)[0].tolist(), NAMES, strict=True))[::-1]
        assert found["image"] == name
        assert [(each["probability"], each["class"]) for each in found["classes"]] == [
            (pytest.approx(share, abs=1e-5), own) for share, own in expected
        ]
    line = f"more/b: {expected[0][1]} {expected[0][0]:.1%}\n"
    assert command("predict", "model/model.safetensors", "more/b", "--top", 1)[1] == line
    shutil.make_archive("more", "zip", "more")
    assert command("predict", "model", "more.zip", "--top", 1)[1].endswith(line[4:])


@pytest.mark.parametrize("mode", ["whole", "center", "square"])
def test_a_large_photograph_gets_the_pixels_that_scoring_gives_it(tmp_path, mode):
    path, exif = tmp_path / "1.jpg", Image.Exif()
    exif[274] = 6  # It lies on its side.
    Image.effect_mandelbrot((1400, 700), (-2, -1, 1, 1), 20).save(path, exif=exif)
    preprocessing = s4ext.Preprocessing(16, [0] * 3, [1] * 3, s4ext.Geometry(mode))
    (scored,) = s4ext.load_data(tmp_path, preprocessing=preprocessing, labelled=False).train.images
    assert np.array_equal(prediction.pixels_of((str(path), None), Target.of(preprocessing)), scored)


def test_names_stay_text_in_the_csv(command, model):
    photos("=cmd.png", "a,\nb.png", os.fsdecode(b"caf\xe9.png"), "ünï.png")
    rows = list(
        csv.DictReader(io.StringIO(command("predict", "model", ".", "--csv", "--top", 4)[1]))
    )
    assert {row["image"] for row in rows} == {
        "./=cmd.png",
        r"a,\nb.png",
        r"caf\udce9.png",
        "ünï.png",
    }
    columns = "class", "class_2", "class_3", "class_4"
    assert {rows[0][name] for name in columns} == {"cat", "'=1+1", "-1", 'a, "b"'}
    assert float(rows[0]["probability"]) >= float(rows[0]["probability_2"]) > 0


def test_unreadable_files_are_named_and_cost_no_other(command, model):
    photos("in/1.png", "in/3.png")
    Path("in/2.png").write_bytes(Path("in/1.png").read_bytes()[:90])
    Path("in/scan.dcm").touch()
    status, out, err = command("predict", "model", "in", "--json")
    first, broken, last = json.loads(out)["predictions"]
    assert status == 2 and "in/2.png is a broken image" in err and "scan.dcm is left out" in err
    assert broken["classes"] == [] and broken["problem"] and first["classes"] != last["classes"]
    assert json.loads(command("predict", "model", "in/3.png", "--json")[1])["predictions"] == [last]
    assert command("predict", "model", "in/2.png", "--csv")[1].endswith("\nin/2.png,,,,,,\n")


def test_only_one_batch_is_read_ahead(command, model, monkeypatch):
    photos(*(f"in/{number}.png" for number in range(9)))
    read, pixels_of = [], prediction.pixels_of
    monkeypatch.setattr(prediction, "BATCH_SIZE", 4)
    monkeypatch.setattr(prediction, "pixels_of", lambda *given: read.append(0) or pixels_of(*given))
    assert [len(read) for _ in prediction.predictions(model, [Path("in")], 1)] == [4] * 4 + [
        8
    ] * 4 + [9]


def test_a_stored_run_predicts(command):
    status, out, _ = command("predict", STORED / "finished", *photos("1.png"))
    assert status == 0 and out.startswith("1.png: ") and "%" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model", "1.png", "missing"], "missing does not exist"),
        (["model", "model"], "model holds no images"),
        (["backbone", "1.png"], "is a backbone: it gives features"),
        (["nothing", "1.png"], "no model.safetensors in nothing"),
        (["model", "1.png", "--csv", "--json"], "not both"),
    ],
)
def test_mistakes_are_named_before_any_output(command, model, arguments, message):
    photos("1.png")
    family = replace(model.family, num_classes=8, outputs_features=True)
    s4ext.Model(family, model.subnet).save("backbone")
    status, out, err = command("predict", *arguments)
    assert (status, out) == (2, "") and message in err

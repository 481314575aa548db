import csv
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

import s4ext
from s4ext.pipeline.saved import open_supernet
from tests.data.parquet_files import noise, write_split
from tests.pipeline import tiny

SUBNET = {"embed_dim": 16, "depth": 2, "num_heads": [1, 2], "mlp_ratio": [2, 1]}
RETRAIN = "RETRAIN: {EMBED_DIM: 16, DEPTH: 2, NUM_HEADS: [1, 2], MLP_RATIO: [2.0, 1.0]}"
FP32 = "--set=evaluate.dtype=fp32"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """With a finished run whose validation images were held out by a seed other than 0."""
    folder = tiny.write_job(tmp_path_factory.mktemp("job"))
    (folder / "data/val.parquet").replace(folder / "data/train.parquet")
    tiny.run(folder, folder / "run", "seed=5", "explore.iterations=1")
    return folder


@pytest.fixture
def result(command):
    def result(*arguments):
        status, out, err = command(*arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return result


def accuracy(model, split):
    return (model(split.images).argmax(1) == split.labels).double().mean().item()


def test_the_stages_one_by_one_repeat_a_run(job, result, tmp_path):
    config = [job / "tiny.yaml", "--data", job / "data", "--seed", 5]
    whole = tiny.run(job, tmp_path / "whole", "seed=5", "explore.method=fixed")
    result("train", *config, "--out", "supernet")
    settings = "--set=search={generations: 2, population: 8, parents: 2}"
    found = result("search", "supernet", settings, FP32)
    assert found["history"] == whole["search"]["history"] and found["budget"] == whole["budget"]
    (tmp_path / "found.json").write_text(json.dumps(found))
    result("train", *config, "--subnet", "found.json", "--out", "model")
    retrained = "whole/retrained" if whole["best"]["weights"] == "inherited" else "whole"
    ours, theirs = (s4ext.load_model(name).state_dict() for name in ("model", retrained))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_run_is_scored_on_the_images_that_it_held_out(job, result):
    best = json.loads((job / "run/result.json").read_text())["best"]
    arguments = ["evaluate", job / "run", "--subnets", job / "run/result.json", FP32]
    for split, key in [("val", "inherited_accuracy"), ("test", "inherited_test_accuracy")]:
        (row,) = result(*arguments, "--split", split, "--seed", 1)["subnets"]
        assert (row["subnet"], row["accuracy"]) == (best["subnet"], best[key])


def test_random_subnets_score_as_their_extracted_models_in_every_form(job, result, command):
    folder = job / "run/supernets/1"
    arguments = ["evaluate", folder, "--random", 6, "--set=budget.params=3k", FP32]
    rows, supernet = result(*arguments)["subnets"], s4ext.Supernet.load(folder)
    val = s4ext.load_data(job / "data", seed=5).val
    lines = list(csv.DictReader(command(*arguments, "--csv")[1].splitlines()))
    shown = command(*arguments)[1]
    assert len(rows) == 6
    for row, line in zip(rows, lines, strict=True):
        model = supernet.extract(s4ext.Subnet(**row["subnet"]))
        assert row["accuracy"] == float(line["accuracy"]) == accuracy(model, val)
        assert row["params"] == int(line["params"]) == sum(map(torch.numel, model.parameters()))
        assert list(map(int, line["num_heads"].split())) == row["subnet"]["num_heads"]
        assert row["params"] <= 3000 and f"{row['accuracy']:.0%}" in shown


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("one.json", json.dumps(SUBNET).encode("utf-8-sig")),
        ("list.json", json.dumps([SUBNET]).encode("utf-16")),
        ("scored.json", json.dumps({"subnets": [{"subnet": SUBNET, "params": 1}]}).encode()),
        (
            "dict.json",
            json.dumps(SUBNET | {"embed_dim": [16, 16]}).replace("depth", "layer_num").encode(),
        ),
        ("retrain.YML", RETRAIN.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_form_of_subnet_file_means_the_same(job, result, tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    scored = result("evaluate", job / "run/supernets/1/supernet.safetensors", "--subnets", name)
    assert [row["subnet"] for row in scored["subnets"]] == [SUBNET]


def test_classes_are_matched_by_name(job, result, tmp_path):
    test = s4ext.load_data(job / "data").test
    images = test.images.permute(0, 2, 3, 1).numpy()
    write_split(
        tmp_path / "d/test.parquet", images, 2 - test.labels.numpy(), tiny.CLASS_NAMES[::-1]
    )
    arguments = ["evaluate", job / "run", "--random", 3, "--split", "test"]
    assert result(*arguments, "--data", "d") == result(*arguments)


def test_training_goes_on_from_saved_weights(job, result, tmp_path):
    start, still = job / "run/supernets/1", "={epochs: 1, lr: 1e-12}"
    (tmp_path / "subnet.json").write_text(json.dumps(SUBNET))
    result("train", "--start", start, "--out", "more", f"--set=train{still}")
    result("train", "--start=more", "--subnet=subnet.json", "--out=model", f"--set=retrain{still}")
    inherited = s4ext.Supernet.load(start).extract(s4ext.Subnet(**SUBNET))
    torch.testing.assert_close(s4ext.load_model("model").state_dict(), inherited.state_dict())
    assert "seed: 5" in (tmp_path / "model/config.yaml").read_text()


def test_a_subnet_of_a_saved_supernet_can_start_from_scratch(job, result, tmp_path):
    (tmp_path / "subnet.json").write_text(json.dumps(SUBNET))
    both = [job / "tiny.yaml", "--subnet=subnet.json", "--data", job / "data", "--seed=5"]
    result("train", *both, "--out=anew")
    start = job / "run/supernets/1"
    result("train", *both, "--start", start, "--set=retrain.finetune=false", "--out=started")
    ours, theirs = (s4ext.load_model(name).state_dict() for name in ("started", "anew"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_training_names_the_classes_of_a_supernet_that_had_no_names(job, result, tmp_path):
    nameless = s4ext.Supernet.load(job / "run/supernets/1")
    nameless.class_names = None
    nameless.save(tmp_path / "nameless")
    result("train", "--start=nameless", "--data", job / "data", "--out=S", "--set=train.epochs=1")
    assert s4ext.Supernet.load("S").class_names == tiny.CLASS_NAMES


def test_an_autoformer_checkpoint_is_scored_searched_and_trained(
    result, command, reference_data, tmp_path
):
    theirs = reference_data / "autoformer"
    table = pq.read_table(reference_data / "cifar10-jpeg/test.parquet").slice(0, 100)
    (tmp_path / "d").mkdir()
    pq.write_table(table, tmp_path / "d/train.parquet")
    given = [theirs / "supernet.pth", "--space", theirs / "supernet.yaml", "--data", "d"]
    rows = result("evaluate", *given, "--subnets", theirs / "subnets.json")["subnets"]
    expected = json.loads((theirs / "subnets.json").read_text())
    assert [row["params"] for row in rows] == [row["params"] for row in expected]
    assert result("search", *given, "--params", "160k")["best"]["params"] <= 160_000
    result("train", "--start", *given, "--out", "more", "--set=train.epochs=1")
    assert s4ext.Supernet.load("more").space.choices["embed_dim"] == (72, 96, 120)

    write_split(tmp_path / "e/val.parquet", noise(3), [0, 1, 2], tiny.CLASS_NAMES)
    status, _, err = command("evaluate", *given[:-1], "e", "--random", 1)
    assert status == 2 and "the supernet has 10 classes" in err


@pytest.mark.parametrize(
    ("arguments", "contents", "message"),
    [
        ("evaluate S", "", "either --subnets FILE or --random N"),
        ("evaluate S --random 1 --json --csv", "", "not both"),
        ("evaluate S --random 1 --split dev", "", "--split must be"),
        ("evaluate S --random 1 --set train.epochs=1", "", "train is not a setting"),
        ("evaluate nowhere --random 1", "", "nowhere does not exist"),
        ("evaluate . --random 1", "", "no supernet.safetensors"),
        ("evaluate f.json --random 1", "", "pass its YAML file as --space"),
        ("evaluate S --subnets none.json", "", "no file none.json"),
        ("evaluate S --subnets f.json", "[]", "holds no subnet"),
        ("evaluate S --subnets f.json", "[{},]", "line 1 column"),
        ("evaluate S --subnets f.json", '{"depth": 1, "depth": 2}', "depth is set twice"),
        (
            "evaluate S --subnets f.json",
            json.dumps([SUBNET, SUBNET | {"embed_dim": 12}]),
            "subnet 2: embed_dim 12 is outside the supernet",
        ),
        ("search S --params 10", "", "no subnet of this space meets"),
        ("evaluate S --random 1 --set search.parents=1", "", "search.parents would have no"),
        ("evaluate S --subnets f.json --set budget.params=1", "", "only limits what --random"),
        ("train demo --subnet f.json --out new --set train.epochs=1", "", "the retrain settings"),
        ("train demo --out new --set retrain.epochs=1", "", "by the train settings"),
        ("train demo --out new --set explore.method=s3", "", "explore.method would have no"),
        ("train --start S --out new --set space.depth=1", "", "--start brings its own"),
        ("train --out new", "", "pass a CONFIG"),
        ("train --start S --out .", "", "holds files already, such as f.json"),
        ("train --start S --subnet f.json --out new", json.dumps([SUBNET] * 2), "keep one"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(
    job, command, tmp_path, arguments, contents, message
):
    (tmp_path / "f.json").write_text(contents)
    words = (job / "run/supernets/1" if word == "S" else word for word in arguments.split())
    status, out, err = command(*words)
    assert (status, out) == (2, "") and message in err
    assert [path.name for path in tmp_path.iterdir()] == ["f.json"]


def test_a_supernet_trained_inside_a_runs_folder_keeps_its_own_held_out_images(job, result):
    shutil.copytree(job / "run", "run")
    result("train", job / "tiny.yaml", "--data", job / "data", "--seed", 6, "--out", "run/more/a")
    (row,) = result("evaluate", "run/more/a", "--random", 1, FP32)["subnets"]
    shutil.copytree("run/more/a", "apart")
    assert result("evaluate", "apart", "--random", 1, FP32)["subnets"] == [row]
    assert int(open_supernet(Path("run/more/a"), None).settings["seed"]) == 6


def test_training_is_not_refused_for_settings_that_it_never_reads(job, result):
    text = tiny.CONFIG.replace("dtype: fp32", "dtype: fp16").replace(
        "survey: 5", "estimator: paper"
    )
    Path("gpu.yaml").write_text(text)
    assert result("train", "gpu.yaml", "--data", job / "data", "--out", "net")["epochs"]
    assert "dtype: fp16" in Path("net/config.yaml").read_text()


def test_evaluate_gives_a_runs_final_model_the_test_accuracy_of_its_result(tmp_path, command):
    result = tiny.run(tiny.write_job(tmp_path), tmp_path / "out")
    scored = json.loads(command("evaluate", "out", "--json")[1])
    assert scored["accuracy"] == result["best"]["test_accuracy"] and scored["divergence"] is None
    status, _, errors = command("evaluate", "out", "--no-labels")
    assert status == 2 and "nothing to measure" in errors

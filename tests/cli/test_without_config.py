"""`s4ext run` and `s4ext.run` with a budget in place of a config."""

import json
import logging

import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import s4ext
from s4ext.data.load import shape_of_data
from s4ext.yaml_text import parse_yaml
from tests.pipeline import tiny

SHORT = {"explore.iterations": 0, "explore.survey": 0, "search.generations": 1}
SHORT |= {"search.population": 10, "train.epochs": 1, "retrain.epochs": 5, "retrain.batch_size": 32}
SETS = [f"--set={key}={value}" for key, value in SHORT.items()]


def test_it_resumes_by_the_same_command_from_python_and_from_what_it_printed(command, tmp_path):
    tiny.write_job(tmp_path)
    arguments = ["run", "--data", "data", "--params", "6k", "--json", *SETS]
    status, out, err = command(*arguments)
    result = json.loads(out)
    assert status == 0 and 1000 < result["best"]["params"] <= 6000
    assert result["best"]["test_accuracy"] > 0.6
    assert s4ext.load_model("runs/data-6k").family.stem_channels

    assert err.startswith("# The config, chosen for 3 classes of colour images, typically 8 px\n")
    (tmp_path / "printed.yaml").write_text(printed := err.partition("\n\n")[0])
    assert "epochs: 5\n" in printed
    for again in (arguments, ["run", "printed.yaml", "--out", "runs/data-6k", "--json"]):
        status, out, err = command(*again)
        assert (status, json.loads(out)) == (0, result) and "already done" in err
    assert s4ext.run(data=tmp_path / "data", params="6k", settings=SHORT) == result
    assert not (tmp_path / "runs/data-6k/earlier").exists()


@pytest.mark.filterwarnings("ignore:the data has no labelled test")
def test_a_dataset_needs_only_a_folder(tmp_path, caplog, monkeypatch):
    data = TensorDataset(
        torch.randint(256, (20, 1, 13, 15), dtype=torch.uint8), torch.arange(20) % 2
    )
    with pytest.raises(s4ext.S4Error, match="pass out"):
        s4ext.run(data=data, macs="500k")

    def stop(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("s4ext.pipeline.training.training", stop)
    with caplog.at_level(logging.INFO, "s4ext"), pytest.raises(KeyboardInterrupt):
        s4ext.run(data=data, macs=5e5, out=tmp_path, settings={"space.depth": range(1, 3)})
    logged = parse_yaml(caplog.messages[0], "the log")
    assert logged["space"]["depth"] == ["1", "2"] and "2 classes of grey" in caplog.messages[0]


def test_the_typical_side_is_the_median_of_the_shorter_ones(tmp_path):
    for i, size in enumerate([(9, 300), (50, 40), (41, 70), (900, 800), (42, 42)]):
        (folder := tmp_path / f"class{i % 2}").mkdir(exist_ok=True)
        Image.new("L", size).save(folder / f"{i}.png")
    assert shape_of_data(tmp_path) == (2, 1, 41)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--params", "200k"], "pass --data FOLDER"),
        (["--data", "nowhere", "--params", "200k"], "nowhere does not exist"),
        (["--data", "builtin:demo", "--params", "lots"], "--params: a size must be a number"),
        (["--data", "builtin:demo", "--macs", "5k"], "too small for 10 classes at 32 px"),
        (["demo", "--params", "20k"], "nearest legal shift"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(command, tmp_path, arguments, message):
    status, out, err = command("run", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ") and message in err
    assert not list(tmp_path.iterdir())

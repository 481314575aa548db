"""`s4ext export`"""

import json
from pathlib import Path

import pytest
import torch

import s4ext
from s4ext.times import time_text
from tests.export.models import pixels
from tests.networks import small_supernet
from tests.pipeline import tiny

SUBNET = {"embed_dim": 24, "depth": 2, "num_heads": [1, 3], "mlp_ratio": 3.5}
QUICK = ("--format", "safetensors")


@pytest.fixture
def supernet(command):
    made = small_supernet()
    made.save("supernet")
    return made


def test_a_runs_final_model_is_exported_once(command):
    run = Path("run")
    result = tiny.run(tiny.write_job(Path("job")), run, "explore.iterations=1", "train.epochs=1")
    assert result["best"]["weights"] == "retrained"
    status, output, errors = command("export", run, "--format", "pt2", "--json")
    assert (status, errors) == (0, "")
    paths = json.loads(output)
    assert paths == {"config": "run/export/config.json", "pt2": "run/export/model.pt2"}
    config, images = json.loads(Path(paths["config"]).read_text()), pixels(3, 3, 8, 8)
    assert config["class_names"] == list(tiny.CLASS_NAMES)
    assert all(config[key] == result["best"][key] for key in ("subnet", "params", "macs"))
    program = torch.export.load(paths["pt2"]).module()
    torch.testing.assert_close(program(images), s4ext.load_model(run)(images))

    status, output, errors = command("export", run, "--format=onnx", "--int8", "--out=8")
    assert (status, "warning" in errors) == (0, False)
    figures = json.loads(Path("8/int8.json").read_text())
    tested = json.loads(command("evaluate", run, "--json")[1])
    assert (figures["images"], figures["fp32"]["accuracy"]) == (
        tested["images"],
        tested["accuracy"],
    )
    assert figures["calibration_images"] == 32
    for name in ("fp32", "int8"):
        own = figures[name]
        assert f"{name} {own['accuracy']:.1%} {time_text(own['microseconds'])}" in " ".join(
            output.split()
        )

    # What is in the way is found before any images are looked for.
    for again in (["--format", "pt2"], ["--int8", "--out=8", "--data=lost"]):
        status, _, errors = command("export", run, *again)
        assert (status, "--overwrite" in errors) == (2, True)
    # The same subnet, but with the searched supernet's weights.
    assert command("export", run, "--subnet", run / "result.json", "--out", "b", *QUICK)[0] == 0
    assert s4ext.load_model("b").subnet == s4ext.load_model(run).subnet
    assert not torch.equal(s4ext.load_model("b")(images), s4ext.load_model(run)(images))


@pytest.mark.parametrize("source", ["supernet", "supernet/supernet.safetensors"])
@pytest.mark.parametrize(
    "subnet", ["subnet.json", f" {json.dumps(SUBNET)}", json.dumps([{"subnet": SUBNET}])]
)
def test_a_subnet_comes_from_a_file_or_inline(command, supernet, source, subnet):
    Path("subnet.json").write_text(json.dumps(SUBNET, indent=2), "utf-8-sig", newline="\r\n")
    status, output, _ = command("export", source, "--subnet", subnet, *QUICK)
    assert status == 0
    assert "supernet/export/model.safetensors" in output
    images = pixels(2, 3, 12, 12)
    expected = supernet(images, s4ext.Subnet(**SUBNET))
    torch.testing.assert_close(s4ext.load_model("supernet/export")(images), expected)


def test_flags_reach_the_export(command, supernet):
    arguments = ("export", "supernet", "--subnet", json.dumps(SUBNET), "--out", "out", *QUICK)
    assert command(*arguments)[0] == 0
    assert command(*arguments, "--no-resize", "--overwrite")[0] == 0
    assert json.loads(Path("out/config.json").read_text())["input"]["shape"][2:] == [12, 12]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere"),
        (["supernet"], "--subnet"),
        (["supernet/supernet.safetensors"], "--subnet"),
        (["supernet", "--subnet", "missing.json"], "missing.json"),
        (["supernet", "--subnet", "{embed_dim: 24}"], "not JSON"),
        (["supernet", "--subnet", '{"depth": 1, "depth": 2}'], "depth is set twice"),
        (["supernet", "--subnet", json.dumps(SUBNET | {"embed_dim": 32})], "24, 54"),
        (["supernet", "--subnet", json.dumps(SUBNET), "--format", "tflite"], "pt2, onnx"),
        (["supernet", "--subnet", json.dumps(SUBNET), "--int8", *QUICK], "int8 is for ONNX"),
        (["supernet", "--subnet", json.dumps(SUBNET), "--int8", "--data", "lost"], "lost"),
        (["supernet", "--subnet", json.dumps(SUBNET), "--data", "photos"], "is for --int8"),
    ],
)
def test_mistakes_are_named_and_write_nothing(command, supernet, arguments, message):
    status, output, errors = command("export", *arguments)
    assert (status, output) == (2, "")
    assert message in errors
    assert sorted(map(str, Path().rglob("*"))) == ["supernet", "supernet/supernet.safetensors"]

"""Whole runs of the other families, and from pretrained weights."""

import json
from pathlib import Path

import pytest
import torch
import yaml

import s4ext
from s4ext.cli.options import load_config
from s4ext.cli.summary import print_summary
from s4ext.pipeline.preparation import set_up
from tests.families.backbones import MEAN, tiny_backbone
from tests.pipeline import tiny

BRIEF = [
    "explore={iterations: 1, samples: 2, survey: 2}",
    "train={epochs: 1, batch_size: 96, flip: false}",
    "retrain={epochs: 1, batch_size: 96}",
    "search={generations: 1, population: 3}",
]
FAMILIES = {
    "swin": "{name: swin, image_size: 16, num_heads: [1, 1, 2, 2], window_size: 2}",
    "shunted": "{name: shunted, image_size: 16, ratio_scale: [1, 1, 1, 1]}",
    "ladder": "{name: ladder, backbone: BACKBONE, head_dim: 4}",
}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A timm ViT of width 24, with 4 blocks of 2 heads."""
    return tiny_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_with_no_choice_of_heads_runs_and_resumes(job, tmp_path, backbone, name):
    overrides = [
        f"family={FAMILIES[name].replace('BACKBONE', backbone)}",
        "space={embed_dim: [4, 8], depth: 1, mlp_ratio: [1, 2]}",
        "budget.params=1M",
        *BRIEF,
    ]
    result = tiny.run(job, tmp_path, *overrides)
    model, test = s4ext.load_model(tmp_path), s4ext.load_data(job / "data").test
    hits = model(test.images).argmax(1) == test.labels
    assert result["best"]["test_accuracy"] == hits.double().mean()
    assert list(result["best"]["subnet"]) == ["embed_dim", "depth", "mlp_ratio"]
    stages = {"swin": [2, 2, 1, 2], "shunted": [2, 1, 3, 1], "ladder": None}[name]
    assert result["best"]["stages"] == stages
    assert (model.preprocessing.mean == MEAN) is (name == "ladder")
    assert tiny.run(job, tmp_path, *overrides) == result
    stored = tmp_path / "config.yaml"
    assert set_up(load_config(str(stored), None)).resolved() == yaml.safe_load(stored.read_text())


def pretrained(backbone):
    space = "space={depth: [3, 4], mlp_ratio: [2, 3]}"
    return [f"pretrained={backbone}", "family={image_size: 8}", space, "budget.params=1M", *BRIEF]


def test_every_network_starts_from_the_pretrained_weights(job, tmp_path, backbone, capsys):
    result = tiny.run(job, tmp_path, *pretrained(backbone), "train.lr=1e-12", "retrain.lr=1e-12")
    timms_crop = s4ext.Geometry("center", 0.875)
    supernets = [s4ext.Supernet.load(path) for path in (tmp_path / "supernets").iterdir()]
    train = s4ext.load_data(job / "data", preprocessing=supernets[0].preprocessing).train
    images, original = train.read(slice(4))[0], s4ext.Pretrained(backbone)
    for supernet in supernets:
        same = original.supernet(supernet.space, tiny.CLASS_NAMES, images=train)
        same.head.load_state_dict(supernet.head.state_dict())
        for subnet in (supernet.space.smallest, supernet.space.largest):
            torch.testing.assert_close(supernet(images, subnet), same(images, subnet))
    model = s4ext.load_model(tmp_path)
    torch.testing.assert_close(model.cls_token, same.cls_token)
    assert len(supernets) > 1 and len(list(tmp_path.glob("store/pretrained/*"))) == 1
    for network in (*supernets, model):
        assert network.preprocessing == s4ext.Preprocessing(8, MEAN, (0.2, 0.25, 0.3), timms_crop)
        assert network.class_names == tiny.CLASS_NAMES
    assert result["space"]["depth"][-1] <= 4
    assert [each["direction"]["depth"] for each in result["iterations"][0]["ruled_out"]] == [1] * 3
    print_summary(result, tmp_path)
    shown = capsys.readouterr().out
    assert "3 moves ruled out: depth 5 is past the 4 of the pretrained weights" in shown
    stored = tmp_path / "config.yaml"
    assert set_up(load_config(str(stored), None)).resolved() == yaml.safe_load(stored.read_text())


def test_pretrained_weights_refuse_a_family_by_stage(job, tmp_path, backbone):
    with pytest.raises(s4ext.S4Error, match="cannot fill a family by_stage"):
        tiny.run(job, tmp_path, *pretrained(backbone), "family.by_stage=true")


def test_pretrained_weights_refuse_a_stem_of_convolutions(job, tmp_path, backbone):
    with pytest.raises(s4ext.S4Error, match="no weights for the convolutions"):
        tiny.run(job, tmp_path, *pretrained(backbone), "family.stem_channels=[4, 8]")


def test_thin_keys_without_pretrained_weights_are_refused_before_any_work(job, tmp_path):
    with pytest.raises(s4ext.S4Error, match="set pretrained, or leave key_dim out"):
        tiny.run(job, tmp_path / "run", "space.key_dim=[2, 4]")
    assert not (tmp_path / "run").exists()


def test_a_pretrained_run_by_channels_resumes(job, tmp_path, backbone):
    space = "space={depth: 2, num_heads: [[0, 1], [1, 2]], mlp_channels: [8, 20]}"
    settings = [*pretrained(backbone), space, "train.epochs=2", "explore.iterations=0"]
    whole = tiny.run(job, tmp_path / "whole", *settings)
    with pytest.raises(KeyboardInterrupt):
        cut = tiny.InterruptAt("Train supernet 1", tiny.IMAGES["train"] // 96 + 2)
        tiny.run(job, tmp_path / "cut", *settings, progress=cut)
    assert list(tmp_path.glob("cut/store/supernet/*/checkpoint.safetensors"))
    assert tiny.untimed(tiny.run(job, tmp_path / "cut", *settings)) == tiny.untimed(whole)
    assert "mlp_channels" in whole["best"]["subnet"]
    stored = tmp_path / "cut/config.yaml"
    assert set_up(load_config(str(stored), None)).resolved() == yaml.safe_load(stored.read_text())


def test_a_pretrained_supernet_trains_alone_and_its_subnet_exports(job, backbone, command):
    settings = [word for each in pretrained(backbone)[:4] for word in ("--set", each)]
    common = job / "tiny.yaml", "--data", job / "data", *settings
    subnet = '{"embed_dim": 24, "depth": 3, "num_heads": 2, "mlp_ratio": 2}'
    for arguments in (
        ("train", *common, "--set=train.epochs=1", "--out=supernet"),
        ("export", "supernet", "--subnet", subnet, "--format=safetensors", "--out=exported"),
    ):
        status, _, err = command(*arguments)
        assert status == 0, err
    supernet, model = s4ext.Supernet.load("supernet"), s4ext.load_model("exported")
    assert supernet.family.refit and not model.family.refit
    images = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(model(images), supernet(images, model.subnet))


def test_a_run_names_its_pretrained_folder_by_its_whole_path(job, backbone, monkeypatch):
    folder = Path(backbone).resolve()
    monkeypatch.chdir(folder.parent)
    config = load_config(str(job / "tiny.yaml"), pretrained(folder.name), data=str(job / "data"))
    assert set_up(config).resolved()["pretrained"] == str(folder)


def test_a_pretrained_start_fine_tunes_gently_unless_told_otherwise(job, backbone):
    def settings(*overrides):
        config = load_config(str(job / "tiny.yaml"), [*pretrained(backbone), *overrides])
        rates = [(each.lr, each.relative_lr) for each in (config.train, config.retrain)]
        assert (config.train.optimizer == "adamw") == bool(config.pretrained)
        assert (config.retrain.optimizer == "adamw") == bool(config.retrain.finetune)
        return *rates, config.retrain.finetune

    assert settings() == ((1e-4, True), (1e-4, True), True)
    assert settings("retrain.finetune=no", "train.lr=0.5") == ((0.5, False), (1e-2, False), False)
    assert settings("train.lr=0.5", "train.relative_lr=true")[0] == (0.5, True)
    assert settings("pretrained=") == ((1e-2, False), (1e-2, False), None)


def test_relative_rates_are_the_same_after_an_interruption(job, tmp_path, backbone):
    overrides = [*pretrained(backbone), "explore.iterations=0"]
    overrides += ["train={epochs: 2, batch_size: 96, lr: 0.1, relative_lr: true}"]
    cut = tiny.InterruptAt("Train supernet 1", 3)
    with pytest.raises(KeyboardInterrupt):
        tiny.run(job, tmp_path / "resumed", *overrides, progress=cut)
    assert list(tmp_path.rglob("checkpoint.safetensors"))
    for name in ("resumed", "whole"):
        tiny.run(job, tmp_path / name, *overrides)
    resumed, whole = (s4ext.Supernet.load(each) for each in tmp_path.glob("*/supernets/1"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("space.depth=[4, 5]", "depth 5 is past the 4 of the pretrained weights"),
        ("family.head_dim=8", "family.head_dim is 8, but .* has 12"),
        ("family.name=swin", "family.name is swin, but .* has vit"),
        ("pretrained=./nowhere", "nowhere"),
    ],
)
def test_a_start_that_the_weights_cannot_fill_is_refused(
    job, tmp_path, backbone, override, message
):
    with pytest.raises(s4ext.S4Error, match=message):
        tiny.run(job, tmp_path / "out", *pretrained(backbone), override)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("use", ["pretrained", "processor", "backbone"])
def test_a_run_starts_again_with_other_weights(job, tmp_path, use):
    folder = tiny_backbone(tmp_path)
    ladder = [
        f"family={FAMILIES['ladder'].replace('BACKBONE', folder)}",
        "space={embed_dim: [4, 8], depth: 1, mlp_ratio: 1}",
        "budget.params=1M",
    ]
    overrides, out = ladder if use == "backbone" else pretrained(folder), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        tiny.run(job, out, *overrides, progress=tiny.InterruptAt("Train supernet 1", 1))
    if use == "processor":
        config = tmp_path / "config.json"
        config.write_text(config.read_text().replace(json.dumps(MEAN), "[0, 0, 0]"))
    else:
        tiny_backbone(tmp_path, seed=1)
    heard = tiny.InterruptAt("Train supernet 1", 1)
    with pytest.raises(KeyboardInterrupt):
        tiny.run(job, out, *overrides, progress=heard)
    assert "the starting weights or their settings have changed" in heard.lines[0]
    assert len(list(out.glob("store/supernet/*"))) == 2

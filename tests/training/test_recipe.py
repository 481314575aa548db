import json

import pytest
import torch

import s4ext
from s4ext.cli.options import load_config
from s4ext.config.presets import presets
from s4ext.training.precision import trains_in_bf16
from s4ext.training.recipe import Recipe, make_recipe
from tests.pipeline import tiny


def test_deits_rate_follows_the_batch_size_unless_it_is_given():
    assert make_recipe("deit", {}).lr == 5e-4
    assert make_recipe("deit", {"batch_size": 1024}).lr == 1e-3
    assert make_recipe("deit", {"batch_size": 1024, "lr": 3e-4}).lr == 3e-4


@pytest.mark.parametrize(
    ("precision", "has_bf16", "has_amx", "width", "expected"),
    [
        ("auto", True, False, 64, True),
        ("auto", True, False, 32, False),
        ("auto", True, True, 384, True),
        ("auto", True, True, 64, False),
        ("auto", False, False, 384, False),
        ("fp32", True, False, 384, False),
        ("bf16", False, False, 64, True),
    ],
)
def test_a_cpu_trains_in_bf16_only_where_that_pays(
    monkeypatch, precision, has_bf16, has_amx, width, expected
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    monkeypatch.setattr("s4ext.training.precision.HAS_AMX", has_amx)
    assert trains_in_bf16(precision, torch.device("cpu"), width) is expected


@pytest.mark.parametrize(
    ("settings", "images", "epochs"),
    [
        ({}, 50_000, 10),
        ({}, 600, 125),
        ({}, 1, 300),
        ({"batch_size": 16}, 600, 14),
        ({"min_steps": 40, "min_epochs": 2}, 600, 10),
        ({"min_steps": 40, "min_epochs": 2}, 50_000, 2),
        ({"epochs": 3, "min_steps": 900}, 600, 3),
    ],
)
def test_a_small_set_gets_more_epochs_unless_they_are_given(settings, images, epochs):
    assert Recipe(**settings).epochs_on(images) == epochs


@pytest.mark.parametrize("images", [100, 1_281_167])
def test_deit_trains_for_300_epochs_of_which_5_warm_up(images):
    recipe = make_recipe("deit", {})
    assert (recipe.epochs_on(images), recipe.warmup * 300) == pytest.approx((300, 5))
    assert make_recipe("deit", {"epochs": 500}).warmup == 0.01
    assert make_recipe("deit", {"epochs": 10}).warmup == 0.04


@pytest.mark.parametrize("name", ["epochs", "min_epochs", "batch_size"])
@pytest.mark.parametrize("value", [0, -1, "x", 10**400], ids=["0", "-1", "text", "huge"])
def test_deit_blames_the_setting_that_was_written(name, value):
    with pytest.raises(s4ext.S4Error, match=f"^{name} must"):
        make_recipe("deit", {name: value})


@pytest.mark.parametrize(
    ("overrides", "epochs"),
    [
        (["train={}", "retrain={}"], (125, 63, 125)),
        (["train.epochs=3", "retrain={recipe: deit}"], (3, 2, 300)),
        (["explore.warm_epochs=7", "retrain.epochs=2"], (75, 7, 2)),
    ],
)
def test_a_configs_trainings_follow_the_number_of_images(overrides, epochs):
    config = load_config("demo", ["explore.warm_start=true", *overrides])
    recipes = config.train, config.warm_train, config.retrain
    assert tuple(recipe.epochs_on(600) for recipe in recipes) == epochs


@pytest.mark.parametrize("name", [name for name in presets() if name.count("-") < 2])
def test_only_the_presets_for_photographs_mirror_or_fix_their_epochs(name):
    config, is_for_photographs = load_config(name, []), name.startswith(("paper-", "staged-"))
    for recipe in (config.train, config.retrain):
        assert recipe.flip == is_for_photographs == (recipe.epochs is not None)


def test_the_commands_train_for_the_steps_asked_for(command, tmp_path):
    """The 192 images make 6 batches."""
    job = tiny.write_job(tmp_path)
    train = "train={min_epochs: 1, min_steps: 20, batch_size: 32, lr: 1e-2}"
    retrain = "retrain={min_epochs: 1, min_steps: 30, batch_size: 32, lr: 1e-2}"
    result = tiny.run(job, job / "run", train, retrain, "explore.warm_start=true")
    first, *warm, final = (len(each["loss"]) for each in result["training"])
    assert (first, set(warm), final) == (4, {2}, 5)
    arguments = ["tiny.yaml", "--data", "data", "--set", train, "--out", "alone", "--json"]
    assert len(json.loads(command("train", *arguments)[1])["epochs"]) == 4

import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar
from unittest import mock

import pytest

import s4ext
from s4ext.cli.options import load_config
from s4ext.config.schema import Config
from s4ext.families import FAMILIES
from s4ext.validation import setting_names

ROOT = Path(__file__).parents[2]
EXAMPLE = Path(__file__).with_name("plain.yaml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(text=EXAMPLE, *overrides, encoding="utf-8", **flags):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        config = load_config(str(tmp_path / "config.yaml"), list(overrides), **flags)
        config.space.build(config.build_family())
        return config

    return load


def test_the_example_means_what_it_says(load):
    config = load()
    family = config.build_family(num_classes=10)
    assert family == s4ext.ViT(image_size=32, patch_size=8, head_dim=16, num_classes=10)
    assert config.space.build(family) == s4ext.SearchSpace(
        family, embed_dim=[48, 64, 80], depth=[2, 3, 4], num_heads=[2, 3, 4], mlp_ratio=[1, 2, 3]
    )
    assert config.budget.build() == s4ext.Budget(params=150_000)
    assert (config.train.epochs, config.retrain.epochs, config.search.population) == (6, 12, 50)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("150k", size) for size in ("0.15M", "1.5e5", "150_000", "150 K", "'150000'")),
        ("\n", "\r\n"),
        (" ", "\N{NO-BREAK SPACE}"),
        ("epochs: 12", "epochs: 012"),
        ("epochs: 6", "epochs: !!int 6, label_smoothing: !!float 1e-1"),
        ("epochs: 6", 'epochs: "6", label_smoothing: 1e-1, flip: no'),
        ("retrain: {epochs: 12}", "retrain:\n  <<: {epochs: 6}\n  epochs: 12\nevaluate:"),
    ],
)
def test_other_spellings_mean_the_same(load, old, new):
    assert old in EXAMPLE
    assert load(EXAMPLE.replace(old, new)) == load()


def test_a_family_may_be_spelt_as_its_class_is(load):
    assert load(EXAMPLE, "family.name=ViT").build_family() == load().build_family()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_mean_the_same(load, encoding):
    assert load(EXAMPLE.replace("\n", "\r\n"), encoding=encoding) == load()


def test_an_autoformer_file_serves_as_the_space(load, tmp_path):
    choices = (
        "EMBED_DIM: [48, 64, 80], DEPTH: [2, 3, 4], NUM_HEADS: [2, 3, 4], MLP_RATIO: [1, 2, 3]"
    )
    (tmp_path / "theirs.yaml").write_text(f"SEARCH_SPACE: {{{choices}}}")
    family, theirs = load().build_family(), load(EXAMPLE, f"space={tmp_path / 'theirs.yaml'}")
    assert theirs.space.build(family) == load().space.build(family)


def test_flags_come_before_overrides_and_those_before_the_file(load):
    overrides = ["seed=1", "device=cpu", "space.depth=[1, 2]", "train.lr = 1e-3"]
    config = load(EXAMPLE, *overrides, seed=2, device=None)
    assert (config.seed, config.device, config.space.depth) == (2, "cpu", [1, 2])
    assert (config.train.lr, config.train.epochs) == (1e-3, 6)


def test_an_override_does_not_reach_through_an_alias(load):
    text = EXAMPLE.replace("\ntrain: ", "\ntrain: &both ").replace("{epochs: 12}", "*both")
    config = load(text, "retrain.epochs=9")
    assert (config.train.epochs, config.retrain.epochs) == (6, 9)


def test_a_registered_family_brings_its_dimensions_and_costs(load):
    with mock.patch.dict(FAMILIES):

        @dataclass(frozen=True)
        class Taps(s4ext.ViT):
            name: ClassVar = "Taps"
            costs: ClassVar = ("params", "macs", "delay")
            dimensions: ClassVar = (*s4ext.ViT().dimensions, s4ext.Dimension("taps", "network"))

            def layout(self, embed_dim, depth, taps):
                return super().layout(embed_dim, depth)

        overrides = "family.name=Taps", "space.taps=[3, 5]", "budget.delay=2k", "budget.min_macs=5"
        config = load(EXAMPLE, *overrides, "space.num_heads=[[1, 2], 3, [2, 4], [1]]")
        space = config.space.build(config.build_family())
    assert space.choices["taps"] == (3, 5)
    assert space.choices["num_heads"] == ((1, 2), (3,), (2, 4), (1,))
    assert config.budget.build() == s4ext.Budget(params=150_000, delay=2000, min_macs=5)
    with pytest.raises(s4ext.S4Error, match=r"budget\.delay is not a setting"):
        load(EXAMPLE, "budget.delay=2k")


def test_a_recipe_fills_in_what_the_section_leaves_out(load):
    train = load(EXAMPLE, "train={recipe: deit, batch_size: 256, mixup: 0}").train
    assert (train.lr, train.mixup, train.cutmix) == (2.5e-4, 0, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("budget:", "budgte:", "budgte is not a setting: did you mean budget?"),
        ("epochs: 6", "epoch: 6", "did you mean train.epochs?"),
        ("epochs: 6", "recipie: deit", "did you mean train.recipe?"),
        ("patch_size", "patchsize", "did you mean family.patch_size?"),
        ("params: 150k", "flops: 2M", "did you mean budget.macs?"),
        ("\ntrain: {epochs: 6}", "\nepochs: 6", "did you mean train.epochs or retrain.epochs?"),
        ("\ntrain: {epochs: 6}", "\ntrain.epochs: 6", "nest the names"),
        ("params:", "max_params:", "did you mean budget.params?"),
        ("params: 150k", "GFLOPs: 4", "did you mean budget.macs?"),
        ("family:", 'data: "C:\\Users"\nfamily:', "backslashes in single quotes"),
        (EXAMPLE, f"```yaml\n{EXAMPLE}```", "remove the Markdown fence"),
        ("epochs: 6", f"recipe: deit, batch_size: {10**400}", "train.batch_size must be less than"),
        ("samples", "colour", "explore takes method, iterations"),
        ("retrain:", "train:", "line 9: train is already set on line 7"),
        ("epochs: 6", "epochs: 6, epochs: 7", "epochs is already set"),
        ("epochs: 6", "<<: {lr: 1}, epochs: 6, epochs: 7", "epochs is already set"),
        ("150k", "150,000", "a comma inside braces splits a number"),
        ("150k", "lots", "budget.params: a size must be a number such as"),
        ("epochs: 6", "epochs:6", "a space after the colon"),
        ("epochs: 6", "epochs: 6.5", "train.epochs must be a valid integer, not '6.5'"),
        ("epochs: 6", "lr: ", "train.lr has no value"),
        ("{epochs: 6}", "6", "train must hold 'name: value' pairs"),
        ("{epochs: 6}", "\n\tepochs: 6", "use spaces, not tabs"),
        ("{epochs: 6}", "{epochs: 6", "line 8"),
        ("epochs: 12", "sampling: sandwich", "set train.sampling instead"),
        ("name: vit", "name: resnet", "'vit', not 'resnet'"),
        ("name: vit, ", "", "family.name is missing: it is one of"),
        ("budget: {params: 150k}", "", "budget is missing: it takes params"),
        ("family:", "format: 2\nnew: 1\nfamily:", "has format 2"),
        (EXAMPLE, "# nothing", "has no settings"),
        (EXAMPLE, "#" * 70_000, "too large to be a config"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_are_named(load, old, new, message):
    with pytest.raises(s4ext.S4Error, match=re.escape(message)):
        load(EXAMPLE.replace(old, new))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epochs", "key=value"),
        ("space.depth=2,3", "in brackets"),
        ("space.depth=[2, deep]", "space.depth must be a valid number, not 'deep'"),
        ("space.dept=[2]", "did you mean depth"),
        ("space.step={depth: 1}", "only space.steps takes names"),
        ("budget.parms=1M", "did you mean budget.params"),
        ("space.depth=[2,", "--set space.depth="),
        ("serach.population=5", "did you mean search"),
    ],
)
def test_mistaken_overrides_are_named(load, override, message):
    with pytest.raises(s4ext.S4Error, match=message):
        load(EXAMPLE, override)


def test_another_encoding_is_named(load):
    with pytest.raises(s4ext.S4Error, match="save it as UTF-8"):
        load(f"# café\n{EXAMPLE}", encoding="cp1252")


def test_the_manuals_name_every_setting():
    manuals = "".join((ROOT / "docs" / name).read_text() for name in ("cli.md", "training.md"))
    names = {key.rpartition(".")[2] for key in setting_names(Config)}
    assert {name for name in names if not re.search(rf"[`.]{name}[`.]", manuals)} == set()

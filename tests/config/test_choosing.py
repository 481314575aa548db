"""The family and the start space of a run with no config."""

import re

import numpy as np
import pytest

import s4ext
from s4ext.config.choosing import chosen_settings
from s4ext.config.reading import overridden
from s4ext.config.schema import Config
from s4ext.data.load import DataShape
from s4ext.validation import validated

CIFAR, PHOTOS = DataShape(10, 3, 32), DataShape(37, 3, 480)


def chosen(data, *overrides):
    config = validated(Config, chosen_settings(overridden({}, overrides, {}), data))
    family = config.build_family(num_classes=data.classes, in_chans=data.channels)
    return config.space.build(family), config.budget.build()


@pytest.mark.parametrize("seed", range(24))
def test_the_space_lies_around_the_budget(seed):
    rng = np.random.default_rng(seed)
    classes, side = int(2 ** rng.uniform(1, 10)), int(2 ** rng.uniform(0, 11))
    cost, tokens = [("params", 1), ("macs", 60)][seed % 2]
    limit = int(tokens * 10 ** rng.uniform(4.3, 8))
    space, budget = chosen(
        DataShape(classes, 1 + 2 * (seed % 3 > 0), side), f"budget.{cost}={limit}"
    )
    centre, largest = budget.count(space.family, [space.center, space.largest], cost)
    assert 0.8 * limit < centre <= limit < largest
    assert 4 <= space.family.image_size // space.family.patch_size <= 14
    assert space.family.image_size <= max(1.15 * side, 8) and space.family.stem_channels


@pytest.mark.parametrize(
    ("data", "params", "sizes"),
    [
        (DataShape(10, 1, 28), "50k", (32, 8, 2)),
        (CIFAR, "200k", (32, 8, 2)),
        (PHOTOS, "200k", (64, 16, 2)),
        (CIFAR, "2M", (32, 4, 5)),
        (PHOTOS, "22M", (224, 16, 12)),
    ],
)
def test_larger_budgets_see_more(data, params, sizes):
    """Other choices would start a stored run anew."""
    space, _ = chosen(data, f"budget.params={params}")
    assert (space.family.image_size, space.family.patch_size, space.center.depth) == sizes


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("family.image_size=28", {"image_size": 28, "patch_size": 4}),
        ("family.patch_size=7", {"image_size": 63, "patch_size": 7, "stem_channels": ()}),
        ("family.stem_channels=[]", {"stem_channels": ()}),
        ("family.stem_channels=[8, 16]", {"patch_size": 8, "stem_channels": (8, 16)}),
        ("family.head_dim=4", {"head_dim": 4}),
        ("space.image_size=[24, 48]", {"image_size": 48, "resizes": True}),
        ("space.depth=[7, 8, 9]", {}),
        ("budget.macs=2M", {"image_size": 32}),
        ("budget.min_params=190k", {}),
    ],
)
def test_the_rest_is_chosen_around_what_is_set(override, expected):
    space, budget = chosen(PHOTOS, "budget.params=200k", override)
    assert {name: getattr(space.family, name) for name in expected} == expected
    assert space.is_legal(budget) and not budget.allows(space.family, space.largest)


@pytest.mark.parametrize(("cost", "words"), [("params", "parameters"), ("macs", "multiply-adds")])
@pytest.mark.parametrize("classes", [2, 21_000])
def test_too_small_a_budget_is_told_the_least_that_works(classes, cost, words):
    data = DataShape(classes, 3, 100)
    with pytest.raises(s4ext.S4Error, match=f"too small for {classes:,} classes") as refusal:
        chosen(data, f"budget.{cost}=100")
    least = int(re.findall(rf"([\d,]+) {words}", str(refusal.value))[0].replace(",", ""))
    space, budget = chosen(data, f"budget.{cost}={least}")
    assert space.is_legal(budget)
    with pytest.raises(s4ext.S4Error, match="too small"):
        chosen(data, f"budget.{cost}={least - 1}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("family.name=swin", "start from one of 's4ext presets'"),
        ("pretrained=vit_tiny_patch16_224", "use 's4ext shrink'"),
        ("family.image_size=50", "use 48 or 52, or set family.patch_size"),
        ("family.patch_size=0", "family.patch_size must be greater than 0"),
        ("space.embed_dim=[256, 320]", "too small.*width 256"),
        ("train.epoch=1", "did you mean train.epochs"),
    ],
)
def test_what_cannot_be_completed_is_refused(override, message):
    with pytest.raises(s4ext.S4Error, match=message):
        chosen(CIFAR, "budget.params=200k", override)

import random
import unicodedata

import pytest
from timm.data import ImageNetInfo
from torchvision.models import ViT_B_16_Weights

from s4ext.data.classes import imagenet_names, match_classes

IDS = ImageNetInfo().label_names()
WORDINGS = {
    "ids": IDS,
    "timm": list(imagenet_names()),
    "torchvision": ViT_B_16_Weights.DEFAULT.meta["categories"],
    "keras": [name.split(",")[0].replace(" ", "_") for name in imagenet_names()],
}


@pytest.mark.parametrize(
    ("names", "known", "expected"),
    [
        (["Sea_Lion", "hot-dog", " IceCream "], ["ice cream", "sea lion", "hot dog"], [1, 2, 0]),
        ([unicodedata.normalize("NFD", "café"), "STRASSE"], ["straße", "café"], [1, 0]),
        (["a", "A", "B"], ["A", "b", "a"], [2, 0, 1]),
        (["Cat", "cat"], ["cat", "dog"], [None, 0]),
        (["A-", "-1", "1-2", "1,5"], ["A", "1", "12", "5"], [None] * 4),
        (["007", "10"], ["10", "7", "1"], [1, 0]),
        (["apple, red", "pear"], ["apple, green", "pear, ripe", "pear, raw"], [None, None]),
        (["sofa", "couch"], ["sofa, couch", "bed"], [None, None]),
        (["cat", "dog"], ["ant", "bee"], [None, None]),
        (["x", "x", "y"], ["x", "x", "y"], [0, 1, 2]),
        (["x", "y"], ["y", "x", "x"], [None, 0]),
        (["n02085620-Chihuahua", "n01440764"], ["Tench", "chihuahua"], [1, 0]),
        (["n02012849", "n99999999"], ["n99999999", "n03126707"], [None, 0]),
    ],
)
def test_names_match_by_their_closest_reading(names, known, expected):
    assert match_classes(names, known) == expected


@pytest.mark.parametrize(
    ("names", "known", "expected"),
    [
        (["0", "1", "2"], ["cow", "ant", "bee"], [0, 1, 2]),
        (["cow", "ant", "bee"], ["0", "2", "1"], [0, 2, 1]),
        (["0", "1", "2"], ["2", "0", "1"], [1, 2, 0]),
        (["0", "1", "2"], ["1", "2", "3"], [None, 0, 1]),
        (["0", "1"], ["cow", "ant", "bee"], [None, None]),
        (["1", "2"], ["cow", "ant"], [None, None]),
    ],
)
def test_positions_count_only_for_a_side_without_names(names, known, expected):
    assert match_classes(names, known) == expected


@pytest.mark.parametrize("known", WORDINGS)
def test_every_wording_of_imagenet_matches_every_other(known):
    for names in WORDINGS.values():
        assert match_classes(names, WORDINGS[known]) == list(range(1000))
    order = random.Random(0).sample(range(1000), 1000)
    assert match_classes([IDS[row] for row in order], WORDINGS[known]) == order


@pytest.mark.parametrize("known", ["ids", "timm"])
def test_imagenets_names_with_two_meanings(known):
    expected = {"crane": None, "cardigan": 474, "Cardigan": 264, "maillot": 638, "tank_suit": 639}
    for name, row in expected.items():
        assert match_classes([name, "n03126707x"], WORDINGS[known]) == [row, None]


def test_imagenets_names_in_another_order_keep_their_meaning():
    shuffled = random.Random(0).sample(WORDINGS["timm"], 1000)
    swapped = [WORDINGS["timm"][row] for row in (1, 0, *range(2, 1000))]
    for names in (shuffled, swapped):
        for name, row in zip(names, match_classes(names, IDS), strict=True):
            assert name == ("crane" if row is None else imagenet_names()[row])

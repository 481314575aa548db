import json
from itertools import product
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "config/plain.yaml"


def params(width, depth, heads, ratio):
    """Of a ViT for 10 classes at 32 px, with patches of 8 and heads of 16."""
    inner, hidden = 16 * heads, width * ratio
    block = 4 * width * inner + 3 * inner + 2 * width * hidden + hidden + 6 * width
    return (192 + 1 + 1 + 17 + 2 + 10) * width + 10 + depth * block


def test_the_figures_equal_a_count_by_hand(command):
    status, out, err = command("space", EXAMPLE, "--set", "space.per_block=false", "--json")
    shown = json.loads(out)
    assert status == 0 and "assume family.num_classes=10" in err
    sizes = [params(*subnet) for subnet in product([48, 64, 80], [2, 3, 4], [2, 3, 4], [1, 2, 3])]
    assert [size["params"] for size in shown["sizes"].values()] == [sizes[0], sizes[40], sizes[80]]
    assert shown["share_within"] == pytest.approx(sum(size <= 150_000 for size in sizes) / 81)
    # The ratios cannot go down, since the lowest would be 0.
    moves = set(product((-1, 0, 1), (-1, 0, 1), (-1, 0, 1), (0, 1))) - {(0, 0, 0, 0)}
    legal = {m for m in moves if params(64 + 16 * m[0], 3 + m[1], 3 + m[2], 2 + m[3]) <= 150_000}
    assert {tuple(each["direction"].values()) for each in shown["neighbors"]} == legal
    assert shown["blocked"] == len(moves - legal)


def test_the_demos_budget_allows_growth_only_as_a_trade(command):
    status, out, err = command("space", "demo", "--json")
    moves = [set(each["direction"].values()) for each in json.loads(out)["neighbors"]]
    growing = [steps for steps in moves if 1 in steps]
    assert (status, err) == (0, "") and growing and all(-1 in steps for steps in growing)


def test_a_space_that_is_not_legal_is_shown_and_then_refused(command):
    status, out, err = command("space", EXAMPLE, "--set", "budget.params=90k")
    assert status == 2 and "nearest legal shift" in err
    assert f"{params(64, 3, 3, 2):,}" in out and "no, by its center subnet" in out


def test_many_axes_are_moved_one_at_a_time(command):
    space = (
        "{embed_dim: [48, 64], depth: 2, num_heads: [[1, 2], [3, 4]], mlp_ratio: [[2, 3], [2, 4]]}"
    )
    arguments = "space", EXAMPLE, "--set", f"space={space}", "--set", "budget.params=1M"
    shown = json.loads(command(*arguments, "--json")[1])
    moves = [{k: v for k, v in each["direction"].items() if v} for each in shown["neighbors"]]
    # Of the five axes' ten moves, two would reach 0.
    assert len(moves) == 8 and all(len(move) == 1 for move in moves)
    assert {"num_heads.1": -1} in moves and {"num_heads.0": -1} not in moves
    assert "num_heads up in block 1" in command(*arguments)[1]


def test_the_cifar_example_starts_within_its_budget(command):
    status, out, _ = command("space", Path(__file__).parents[2] / "examples/cifar10.yaml", "--json")
    stem = 9 * (3 * 24 + 24 * 48 + 2 * 48 * 48) + 2 * (24 + 3 * 48) + (9 * 48 - 192) * 64
    _, centre, _ = (size["params"] for size in json.loads(out)["sizes"].values())
    assert status == 0 and centre == stem + params(64, 2, 3, 2) < 150_000

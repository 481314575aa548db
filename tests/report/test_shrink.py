"""A shrink's page and summary, and with them per-block spaces and other dimensions and costs."""

import re

import pytest
from numpy.testing import assert_allclose

import s4ext
from s4ext.cli.summary import print_summary
from tests.report import shrunk
from tests.report.pages import Scatter, part, report, rewrite_result, rows, text

RESULT = shrunk.result()
COMPARISON = [
    ["Model", "Parameters", "Latency", "Accuracy", "Agreement", "Divergence"],
    ["original", "300M (100%)", "1,764 (100%)", "84.0% ±1.1", "100.0%", "0.000"],
    ["first blocks", "140M (47%)", "823 (47%)", "39.0% ±1.1", "30.0%", "2.310"],
    ["even cut", "148M (49%)", "870 (49%)", "53.0% ±1.1", "53.3%", "1.540"],
    ["searched, delivered", "149.5M (50%)", "879 (50%)", "77.0% ±1.1", "88.3%", "0.385"],
]
FINISH = [
    ["Step", "Accuracy", "Divergence", "Kept"],
    ["closed form", "72.0%", "0.600", "yes"],
    ["refitted in sequence", "61.0%", "1.200", "no"],
    ["distilled", "79.0%", "0.350", "yes"],
]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return report(shrunk.write(tmp_path_factory.mktemp("shrunk"), RESULT))


def test_the_delivered_model_stands_beside_the_original_and_the_baselines(page):
    assert text(page.find(".//h1")) == (
        "someone/<large> shrunk to 50% of its parameters, with 77.0% test accuracy against 84.0%"
    )
    assert rows(part(page, "comparison")) == COMPARISON + FINISH
    assert "879 97.7% of the budget of 900" in text(part(page, "latency"))
    assert [row[0] for row in rows(part(page, "time"))] == ["Statistics", "Finish", "Total"]


def test_accuracy_against_size_is_on_the_validation_images(page):
    plot = Scatter(part(page, "size-params"))
    expected = {
        "faint": [(75e6, 30), (150e6, 72), (225e6, 84)],
        "ink": [(300e6, 86)],
        "gold": [(140e6, 41)],
        "green": [(148e6, 55)],
        "accent": [(149.5e6, 79)],
    }
    for color, points in expected.items():
        assert_allclose(plot.marks(color), points, rtol=3e-3)
    assert_allclose(Scatter(part(page, "size-latency")).limits(), [900], rtol=3e-3)


def test_each_block_shows_what_it_kept(page):
    for name in shrunk.STEPS:
        plot = Scatter(part(page, f"kept-{name}"))
        for color, subnet in [("faint", shrunk.WHOLE), ("data", RESULT["best"]["subnet"])]:
            assert_allclose(plot.bars(color), list(enumerate(subnet[name])), rtol=3e-3, atol=1e-2)
    assert "embed_dim 960 of 1,024" in text(part(page, "kept"))


def test_fifty_axes_are_plotted_by_block_and_the_reasons_are_the_recorded_ones(page):
    for number, iteration in enumerate(RESULT["iterations"], 1):
        assert f"Space {number}: {iteration['reason']}" in text(part(page, "spaces"))
        plot = Scatter(part(page, f"gradient-{number}-num_heads"))
        for color, as_wanted in [("data", True), ("budget", False)]:
            expected = [
                (block, iteration["gradient"][axis])
                for block in range(shrunk.BLOCKS)
                for axis in [f"num_heads.{block}"]
                if (iteration["direction"][axis] == iteration["preferred"][axis]) == as_wanted
            ]
            assert_allclose(plot.bars(color), expected, atol=1e-3)
    overview, heads, _ = map(rows, part(page, "spaces").iter("table"))
    lists = [each["space"]["num_heads"] for each in RESULT["iterations"]]
    assert overview[1][3] == f"{min(map(min, lists[0]))} to {max(map(max, lists[0]))} by block"
    assert heads[6][:4] == ["5", *(" ".join(map(str, own[5])) for own in lists)]


def test_the_moves_of_a_start_subnet_are_shown_as_explore_records_them(tmp_path, capsys):
    family = s4ext.ViT(image_size=8, patch_size=4, num_classes=2, head_dim=4, by_channels=True)
    sizes = {"embed_dim": 16, "depth": 6}
    space = s4ext.SearchSpace(
        family, **sizes, num_heads=[[1, 2, 3]] * 6, mlp_channels=[[8, 16, 24]] * 6
    )
    start = s4ext.Subnet(**sizes, num_heads=[2] * 6, mlp_channels=[16] * 6)

    def score(subnets):
        return [-sum((own - block) ** 2 for block, own in enumerate(s.num_heads)) for s in subnets]

    budget = s4ext.Budget(params=int(family.count_params(start)))
    found = s4ext.explore(space, budget, lambda _: score, start=start)
    result = RESULT | found.to_dict() | {"search": None}
    spaces = part(report(shrunk.write(tmp_path, result)), "spaces")
    print_summary(result, tmp_path)
    for shown in (text(spaces), capsys.readouterr().out):
        assert all(each.reason in shown for each in found.iterations)
    heads = list(map(rows, spaces.iter("table")))[1]
    assert found.space != space
    assert [row[-1] for row in heads[1:]] == [
        " ".join(map(str, own)) for own in found.space.choices["num_heads"]
    ]


def test_without_labels_a_baseline_that_wins_is_shown_by_divergence(tmp_path):
    result = shrunk.result(has_labels=False, delivered="first blocks")
    page = report(shrunk.write(tmp_path, result))
    assert text(page.find(".//h1")).endswith(
        "47% of its parameters, with a divergence of 2.310 from it"
    )
    assert "accuracy" not in text(page.find(".//main")).lower()
    assert "a baseline, the first blocks" in text(part(page, "comparison"))
    assert_allclose(Scatter(part(page, "size-params")).marks("accent"), [(140e6, 2.1)], rtol=3e-3)
    assert rows(part(page, "kept"))[11:13] == [
        ["10", "16 of 16", "4,096 of 4,096"],
        ["11", "0 of 16", "0 of 4,096"],
    ]
    (tmp_path / "result.json").unlink()
    unfinished = text(report(tmp_path))
    assert "Finish: not begun" in unfinished and "at most 150,000,000 parameters" in unfinished


def test_the_summary_has_the_same_tables(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "110")
    print_summary(RESULT, tmp_path)
    out = capsys.readouterr().out
    heads, channels = (RESULT["best"]["subnet"][name][23] for name in shrunk.STEPS)
    for row in [*COMPARISON, *FINISH, ["23", f"{heads} of 16", f"{channels:,} of 4,096"]]:
        assert re.search(" +".join(map(re.escape, row)), out), row
    assert RESULT["iterations"][0]["reason"] in out and f"s4ext export {tmp_path}" in out


def test_any_dimension_is_shown_in_its_scope(copied):
    subnet = {"tokens": 49, "window": [7, 14], "rank": [1, 2, 3]}
    scopes = {"tokens": "network", "window": "stage", "rank": "block"}

    def rename(result):
        result["best"] |= {"subnet": subnet, "stages": [1, 2]}
        result["dimensions"] = scopes

    rewrite_result(copied, rename)
    model = part(report(copied), "model")
    assert "tokens 49, at 8 px" in text(model)
    assert [" ".join(row) for row in rows(model)] == [
        *("Stage 0 1", "window 7 14"),
        *("Stage 0 1", "Block 0 1 2", "rank 1 2 3"),
    ]
    assert [cell.get("colspan") for cell in model.iterfind(".//th[@colspan]")] == ["1", "2"]

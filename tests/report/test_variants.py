"""Each family, method and kind of budget."""

import shutil

from numpy.testing import assert_allclose

from tests.families.backbones import tiny_backbone
from tests.pipeline import tiny
from tests.pipeline.test_methods import TIGHT
from tests.pipeline.test_starts import BRIEF
from tests.report.pages import Scatter, loaded_model, part, report, rewrite_result, rows, text

NO_HEADS = ("space={embed_dim: 4, depth: 3, mlp_ratio: [1, 2]}", "budget.params=1M")


def test_blocks_are_grouped_by_stage(job, tmp_path):
    family = "family={name: swin, image_size: 16, num_heads: [1, 1, 2, 2], window_size: 2}"
    ratios = tiny.run(job, tmp_path, family, *NO_HEADS, *BRIEF)["best"]["subnet"]["mlp_ratio"]
    page = report(tmp_path)
    assert [int(cell.get("colspan")) for cell in page.iterfind(".//th[@colspan]")] == [2, 2, 3, 2]
    assert rows(part(page, "model"))[2:] == [["mlp_ratio", *map(str, ratios)]]
    gains = [row[:2] for row in rows(part(page, "gradients"))[1:3]]
    assert gains == [["embed_dim", "fixed"], ["depth", "fixed"]]


def test_a_run_with_a_list_for_each_block(job, tmp_path):
    space = "space={embed_dim: 8, depth: 2, num_heads: [[1, 2], [2, 3]], mlp_ratio: [1, 2]}"
    (iteration,) = tiny.run(job, tmp_path, space, *BRIEF)["iterations"]
    page = report(tmp_path)
    assert rows(part(page, "spaces"))[1][1:5] == ["8", "2", "1 to 3 by block", "1 2"]
    assert [row[0] for row in rows(part(page, "gradients"))[1:6]] == list(iteration["gradient"])
    assert "num_heads.1" in text(part(page, "gradient-1-num_heads"))
    assert iteration["reason"] in text(part(page, "spaces"))


def test_a_decoders_report_needs_no_backbone(job, tmp_path):
    backbone = tiny_backbone(tmp_path / "backbone")
    family = f"family={{name: ladder, backbone: {backbone}, head_dim: 4}}"
    tiny.run(job, tmp_path / "run", family, *NO_HEADS, *BRIEF)
    shutil.move(tmp_path / "run", tmp_path / "moved")
    shutil.rmtree(backbone)
    assert f"frozen backbone, {backbone}" in text(part(report(tmp_path / "moved"), "model"))


def test_s3_can_end_with_no_model(job, tmp_path, size_pays):
    tiny.run(job, tmp_path, *TIGHT, "explore.method=s3")
    page = report(tmp_path)
    assert text(page.find(".//h1")) == "No ViT of the last space fits the budget"
    assert part(page, "loading") is None and part(page, "search") is None
    assert rows(part(page, "spaces"))[-1] == ["3", "8", "3 4 ↑", "1", "3 4 ↑", "none"]
    assert "E-T score" in text(part(page, "gradients"))


def test_backtracking_shows_the_way_back(job, tmp_path, size_pays):
    tiny.run(job, tmp_path, *TIGHT, "explore.method=s3-backtrack")
    spaces = part(report(tmp_path), "spaces")
    assert [row[0] for row in rows(spaces)[1:]] == ["1, searched", "2", "3"]
    assert "Backtracked 2 steps" in text(spaces)


def test_a_fixed_space_has_no_gradients(job, tmp_path):
    tiny.run(job, tmp_path, *BRIEF, "explore.method=fixed", "budget={}")
    page = report(tmp_path)
    assert rows(part(page, "spaces"))[1:] == [["1, searched", "8 16 24", "1 2 3", "1 2", "1 2"]]
    assert part(page, "gradients") is None and part(page, "surveys") is None
    assert "Budget: no limit" in text(page) and Scatter(part(page, "front-params")).limits() == []
    assert loaded_model(page).class_names == tiny.CLASS_NAMES


def test_no_survey_a_budget_too_far_off_to_draw_and_the_steepest_move(job, tmp_path):
    settings = "explore.survey=0", "explore.move=steepest", "budget.params=2G"
    tiny.run(job, tmp_path, *BRIEF, *settings)
    page = report(tmp_path)
    assert part(page, "surveys") is None
    assert "the longest bar comes first" in text(part(page, "gradients"))
    front = part(page, "front-params")
    assert Scatter(front).limits() == [] and "budget 2G →" in text(front)


def test_a_budget_on_multiply_adds_alone_plots_against_them(job, tmp_path):
    result = tiny.run(job, tmp_path, *BRIEF, "search.population=20", "budget={macs: 20k}")
    page = report(tmp_path)
    for name in ("survey-1", "front-macs"):
        assert_allclose(Scatter(part(page, name)).limits(), [20_000], rtol=3e-3)
    assert f"{result['best']['macs'] / 20_000:.1%} of the budget" in text(part(page, "macs"))
    points = {(each["macs"], 100 * each["score"]) for each in result["search"]["history"]}
    undominated = [
        (x, y) for x, y in points if not any(a <= x and b >= y for a, b in points - {(x, y)})
    ]
    assert_allclose(Scatter(part(page, "front-macs")).marks("data"), sorted(undominated), rtol=3e-3)


def test_a_subnet_must_meet_all_three_limits(job, tmp_path):
    budget = "budget={min_params: 2k, params: 6k, macs: 20k}"
    result = tiny.run(job, tmp_path, *BRIEF, "explore.survey=100", budget)
    survey, plot = result["iterations"][0]["survey"], Scatter(part(report(tmp_path), "survey-1"))
    # As in a result from before surveys recorded it.
    rewrite_result(tmp_path, lambda old: old["iterations"][0]["survey"].pop("fits", None))
    older = Scatter(part(report(tmp_path), "survey-1"))
    assert_allclose(older.marks("data"), plot.marks("data"))
    between = [
        (params, macs)
        for params, macs in zip(survey["params"], survey["macs"], strict=True)
        if 2000 <= params <= 6000
    ]
    fitting = [params for params, macs in between if macs <= 20_000]
    assert 0 < len(fitting) < len(between)
    assert_allclose(plot.marks("data")[:, 0], fitting, rtol=3e-3)
    assert_allclose(plot.limits(), [2000, 6000], rtol=3e-3)

"""The page of a finished run says what the run found."""

import re
import shlex
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import s4ext
from s4ext.report import plots
from s4ext.report.drawing import COLORS
from tests.pipeline import tiny
from tests.report.pages import Scatter, loaded_model, part, report, rewrite_result, rows, text


def test_it_leads_with_the_model_that_its_lines_load(page, job):
    model, test = loaded_model(page), s4ext.load_data(job / "data").test
    params = sum(parameter.numel() for parameter in model.parameters())
    accuracy = float((model(test.images).argmax(1) == test.labels).double().mean())
    headline = f"A ViT of {params:,} parameters, with {accuracy:.0%} test accuracy"
    assert text(page.find(".//h1")) == headline
    assert f"{params:,} {params / 4500:.1%} of the budget of 4,500" in text(part(page, "params"))
    assert rows(part(page, "model"))[1:] == [
        [name, *(f"{value:g}" for value in getattr(model.subnet, name))]
        for name in ("num_heads", "mlp_ratio")
    ]
    sections = [section.get("id") for section in page.iter("section")]
    expected = "model by-class spaces gradients surveys search training time run"
    assert " ".join(name for name in sections if name != "warnings") == expected


@pytest.mark.parametrize("has_model", [True, False])
def test_its_command_exports_what_its_lines_load(command, finished, job, tmp_path, has_model):
    folder = shutil.copytree(finished[0], tmp_path / "it's a run")
    if not has_model:
        (folder / "model.safetensors").unlink()
    page, test = report(folder), s4ext.load_data(job / "data").test
    _, *arguments = shlex.split(text(part(page, "export")))
    assert command(*arguments, "--format=safetensors", "--out=exported")[0] == 0
    logits = loaded_model(page)(test.images)
    assert s4ext.load_model("exported")(test.images).equal(logits)
    accuracy = finished[1]["best"]["test_accuracy" if has_model else "inherited_test_accuracy"]
    assert (logits.argmax(1) == test.labels).double().mean() == accuracy
    assert ("The final model's file is gone" in text(page)) != has_model


def test_each_gradient_has_its_errors_and_blocked_moves(page, finished):
    panels = part(page, "gradients").find("div[@class='panels']")
    iterations = finished[1]["iterations"]
    assert any(iteration["blocked"] for iteration in iterations)
    for panel, iteration in zip(panels, iterations, strict=True):
        gains, *blocked = map(rows, panel.iter("table"))
        for name, shown, _, moved in gains[1:]:
            gain, error = map(float, shown.split("±"))
            half = 0.501 * 10 ** -len(shown.split("±")[1].partition(".")[2])
            assert gain == pytest.approx(100 * iteration["gradient"][name], abs=half)
            assert error == pytest.approx(100 * iteration["standard_error"][name], abs=half)
            assert error >= 1 or len(shown.split("±")[1].lstrip("0.")) <= 1
            assert {"↑": 1, "·": 0, "↓": -1}[moved[0]] == (iteration["direction"] or {}).get(
                name, 0
            )
        listed = [
            {name: 1 if way == "up" else -1 for name, way in map(str.split, row[0].split(", "))}
            for table in blocked
            for row in table[1:]
        ]
        expected = [{k: v for k, v in move.items() if v} for move in iteration["blocked"]]
        assert sorted(listed, key=str) == sorted(expected, key=str)


def test_the_error_bars_span_one_standard_error_each_way(page, finished):
    for number, iteration in enumerate(finished[1]["iterations"], 1):
        svg = part(page, f"gradient-{number}")
        ticks = [
            (float(label.get("x")), float(label.text.replace("\N{MINUS SIGN}", "-")))
            for label in svg.iter("text")
            if label.text[-1].isdigit()
        ]
        scale = np.poly1d(np.polyfit(*np.transpose(ticks), 1))
        bars = [path for path in svg.iter("path") if path.get("clip-path")]
        ends = [bar.get("d").split()[1::3] for bar in bars if COLORS["ink"] in bar.get("style")]
        gains, errors = (
            100 * np.array(list(iteration[name].values()))
            for name in ("gradient", "standard_error")
        )
        expected = np.transpose([gains - errors, gains + errors])
        found = scale(np.array(ends, dtype=float))
        assert_allclose(np.sort(found, axis=0), np.sort(expected, axis=0), atol=1e-3)


def test_a_survey_plot_puts_each_subnet_where_it_belongs(page, finished):
    for number, iteration in enumerate(finished[1]["iterations"], 1):
        survey, plot = iteration["survey"], Scatter(part(page, f"survey-{number}"))
        points = np.transpose([survey["params"], np.multiply(survey["scores"], 100)])
        fits = points[:, 0] <= 4500
        assert_allclose(plot.marks("data"), points[fits], rtol=3e-3)
        assert_allclose(plot.marks("faint"), points[~fits], rtol=3e-3)
        assert_allclose(plot.marks("accent"), [points.mean(axis=0)], rtol=3e-3)
        assert_allclose(plot.limits(), [4500], rtol=3e-3)
    assert "the same slice of 200 validation images" in text(part(page, "surveys"))


def test_the_front_is_the_searchs_own_with_the_budget_line(page, finished):
    search, best, plot = (
        finished[1]["search"],
        finished[1]["best"],
        Scatter(part(page, "front-params")),
    )
    for color, name in [("data", "pareto"), ("faint", "history")]:
        expected = [(each["params"], 100 * each["score"]) for each in search[name]]
        assert_allclose(plot.marks(color), expected, rtol=3e-3)
    winner = best["params"], 100 * best["inherited_accuracy"]
    assert_allclose(plot.marks("accent"), [winner], rtol=3e-3)
    assert_allclose(plot.limits(), [4500], rtol=3e-3)


def test_days_of_training_read_as_hours(copied):
    seconds = [0.04, 200_000, 59.97, 3599.6, 125, 12.34]

    def lengthen(result):
        for timing, own in zip(result["timings"].values(), seconds, strict=True):
            timing["seconds"] = own

    rewrite_result(copied, lengthen)
    assert [row[1:3] for row in rows(part(report(copied), "time"))] == [
        ["0.0 s", "0%"],
        ["55 h 33 min", "98%"],
        ["1 min 0 s", "0%"],
        ["1 h 0 min", "2%"],
        ["2 min 5 s", "0%"],
        ["12.3 s", "0%"],
        ["56 h 37 min", ""],
    ]


def test_a_huge_survey_is_thinned_but_its_mean_is_not(copied):
    def enlarge(result):
        count = 3 * plots.MOST_POINTS
        scores = np.linspace(0.2, 0.8, count).tolist()
        sizes = np.linspace(1000, 4000, count).round().tolist()
        for iteration in result["iterations"]:
            iteration["survey"] |= {"scores": scores, "mean": 0.5, "params": sizes, "macs": sizes}
            iteration["survey"]["fits"] = [True] * count

    rewrite_result(copied, enlarge)
    page = report(copied)
    plot = Scatter(part(page, "survey-1"))
    assert len(plot.marks("data")) == plots.MOST_POINTS
    assert_allclose(plot.marks("accent"), [(2500, 50)], rtol=3e-3)
    assert "The plots show the first 2,000" in text(page)


def test_warnings_come_first(copied):
    rewrite_result(copied, lambda result: result.update(warnings=["one <b>", "two"]))
    first = report(copied).find(".//main")[0]
    assert [text(each) for each in first] == ["Warning: one <b>", "Warning: two"]


def test_the_validation_curve_ends_at_the_retrained_models_accuracy(page, finished):
    curve, result = Scatter(part(page, "validation")).marks("data"), finished[1]
    expected = [(n, 100 * own) for n, own in enumerate(result["training"][-1]["validation"], 1)]
    assert_allclose(curve, expected, rtol=3e-3)
    retrained = result["best"]["validation"]["retrained"]["accuracy"]
    assert_allclose(curve[-1], (4, 100 * retrained), rtol=3e-3)


def test_the_page_needs_nothing_else_and_each_plot_has_a_text(page):
    elements = list(page.iter())
    assert not {each.tag for each in elements} & {"script", "link", "img", "image", "iframe", "a"}
    ids = [each.get("id") for each in elements if each.get("id")]
    assert len(ids) == len(set(ids))
    values = [value for each in elements for value in each.attrib.values()]
    styles = [each.text for each in page.iter("style")]
    targets = re.findall(r"(?:url\(|@import)([^)]*)", " ".join(values + styles))
    targets += [value for each in elements for name, value in each.items() if "href" in name]
    assert targets and set(targets) <= {f"#{name}" for name in ids}
    for svg in page.iter("svg"):
        assert svg.get("role") == "img" and re.search(r"\d", svg[0].text) and svg[0].tag == "title"
    assert [text(name) for name in part(page, "classes")] == list(tiny.CLASS_NAMES)

"""Skewed classes, in every command's results, against the saved networks' own logits."""

import json
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn.functional import cross_entropy

import s4ext
from s4ext.cli.output import by_class_sections, print_sections
from s4ext.config.digits import percent
from s4ext.pipeline import scores as accuracies
from tests.data.parquet_files import noise, write_split
from tests.pipeline import tiny
from tests.pipeline.test_job import searched_supernet
from tests.report.pages import Scatter, part, report, rows, text

NAMES = ("<b>rare", "common", "middling")
SHORT = ("explore.iterations=1", "train.epochs=4")


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skewed")
    for seed, (split, count) in enumerate(tiny.IMAGES.items()):
        labels = np.resize([0, 1, 1, 1, 1, 1, 1, 1, 2, 2], count)
        tint = 22 * np.eye(3, dtype=np.uint8)[labels][:, None, None]
        images = noise(count, seed=seed) // 2 + tint
        write_split(folder / f"data/{split}.parquet", images, labels, NAMES)
    (folder / "tiny.yaml").write_text(tiny.CONFIG)
    return folder


@pytest.fixture(scope="module", params=["balanced_accuracy", "loss"])
def run(request, skewed):
    folder = skewed / request.param
    return folder, tiny.run(skewed, folder, *SHORT, f"search.metric={request.param}")


@torch.no_grad()
def measured(model, split):
    logits = model(split.images).double()
    hits = (logits.argmax(1) == split.labels).double()
    recalls = [hits[split.labels == label].mean().item() for label in range(3)]
    return {
        "accuracy": hits.mean().item(),
        "accuracy_by_class": recalls,
        "balanced_accuracy": np.mean(recalls),
        "loss": -cross_entropy(logits, split.labels).item(),
    }


def assert_figures(found, expected):
    for name in ("accuracy", "accuracy_by_class", "balanced_accuracy"):
        assert found[name] == pytest.approx(expected[name])


def test_a_run_follows_its_metric_and_gives_each_class(skewed, run):
    (folder, result), data = run, s4ext.load_data(skewed / "data")
    best, metric, supernet = result["best"], result["metric"], searched_supernet(folder)
    assert metric == folder.name and result["class_names"] == list(NAMES)
    for candidate in result["search"]["history"]:
        expected = measured(supernet.extract(s4ext.Subnet(**candidate["subnet"])), data.val)
        assert candidate["score"] == pytest.approx(expected[metric], abs=1e-5)
    assert best["subnet"] == max(result["search"]["pareto"], key=lambda c: c["score"])["subnet"]
    model = s4ext.load_model(folder)
    assert_figures(best["test"], measured(model, data.test))
    assert (best["test"]["images_by_class"], best["test"]["baseline"]) == ([10, 70, 20], 0.7)
    assert (
        best["inherited_accuracy"] == measured(supernet.extract(model.subnet), data.val)["accuracy"]
    )
    highest = max(own["score"] for own in best["validation"].values())
    assert highest == pytest.approx(measured(model, data.val)[metric], abs=1e-5)


def test_a_resumed_run_reads_its_scores_from_the_journal(skewed, run, tmp_path):
    overrides = *SHORT, f"search.metric={run[1]['metric']}"
    with pytest.raises(KeyboardInterrupt):
        tiny.run(skewed, tmp_path, *overrides, progress=tiny.InterruptAt("Search", 1))
    assert "Search: unfinished" in text(report(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        tiny.run(skewed, tmp_path, *overrides, progress=tiny.InterruptAt("Retrain the winner", 1))
    shown = text(part(report(tmp_path), "inherited_accuracy"))
    assert f" {run[1]['best']['inherited_accuracy']:.0%} " in shown
    assert tiny.untimed(tiny.run(skewed, tmp_path, *overrides)) == tiny.untimed(run[1])
    assert tiny.journal_keys(tmp_path) == tiny.journal_keys(run[0])


def test_the_summary_and_the_report_show_the_classes_and_the_metric(run, command):
    folder, result = run
    test, page = result["best"]["test"], report(folder)
    status, out, _ = command("run", folder / "config.yaml", "--out", folder)
    expected = [
        [name, str(images), f"{accuracy:.0%}"]
        for name, images, accuracy in zip(
            NAMES, [10, 70, 20], test["accuracy_by_class"], strict=True
        )
    ]
    assert sorted(row[:3] for row in rows(part(page, "by-class"))[1:]) == expected
    assert status == 0 and all(re.search(" +".join(row), out) for row in expected)
    for shown in (" ".join(out.split()), text(page)):
        assert f"Balanced accuracy {percent(test['balanced_accuracy'], 100)} ±" in shown
        assert "the commonest class, common, scores 70%, or 33% balanced" in shown
        assert not re.search(r"\.\d+% [^o]", shown)
    factor = -1 if result["metric"] == "loss" else 100
    front = [(each["params"], factor * each["score"]) for each in result["search"]["pareto"]]
    assert_allclose(Scatter(part(page, "front-params")).marks("data"), front, rtol=5e-3)
    assert rows(part(page, "search"))[0][0] == result["metric"].replace("_", " ").capitalize()


def test_evaluate_and_search_give_each_class(skewed, run, command):
    (folder, result), val = run, s4ext.load_data(skewed / "data").val
    supernet, fp32 = searched_supernet(folder), "--set=evaluate.dtype=fp32"
    search = ["search", folder, fp32, "--set=search.generations=1"]
    evaluate = ["evaluate", folder, fp32, "--random=3"]
    found, scored = (json.loads(command(*each, "--json")[1]) for each in (search, evaluate))
    for row in (*scored["subnets"], found["best"]):
        expected = measured(supernet.extract(s4ext.Subnet(**row["subnet"])), val)
        assert_figures(row, expected)
    assert found["metric"] == result["metric"]
    assert found["best"]["score"] == pytest.approx(expected[result["metric"]], abs=1e-5)
    assert found["baseline"] == scored["baseline"] == (val.labels == 1).double().mean().item()
    for each in (search, evaluate):
        assert re.search(r"(?s)Balanced.*<b>rare +26 .*commonest class, common", command(*each)[1])


def test_the_terminal_shows_the_lowest_of_a_thousand_classes(capsys):
    figures = {
        "images_by_class": [0] + [50] * 1000,
        "accuracy_by_class": [None] + [0.9] * 999 + [0.02],
        "baseline": 0.001,
        "balanced_baseline": 0.001,
    }
    print_sections(*by_class_sections("By class", figures, [f"c{n}" for n in range(1001)]))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 16 and "the lowest 10 of 1,000" in lines[0]
    assert lines[3].split() == ["c1000", "50", "2%"]


def test_control_characters_in_a_class_name_are_shown_and_not_obeyed(capsys):
    found = accuracies.figures(s4ext.ClassAccuracy(np.array([[1, 1]]), np.array([3, 2])))
    print_sections(*by_class_sections("Classes", found, ["a\x1b[2Jb", "two\nlines"]))
    out = capsys.readouterr().out
    assert "\x1b" not in out and out.count(r"a\x1b[2Jb") == 2 and r"two\nlines" in out

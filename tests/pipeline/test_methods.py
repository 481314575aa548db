"""Whole runs by each method. Where size must always pay, it stands in for the scores of S3."""

import json
import re

import pytest

import s4ext
from s4ext.cli.summary import print_summary
from s4ext.search import exploration
from tests.pipeline import tiny

# Only the smallest subnet fits, so any growth leaves the budget.
TIGHT = ("space={embed_dim: 8, depth: [1, 2], num_heads: 1, mlp_ratio: [1, 2]}", "budget.params=1k")


@pytest.fixture
def size_pays(monkeypatch):
    measure = exploration.s3_gradient

    def by_size(space, budget, score, *rest):
        score([space.center])
        return measure(space, budget, space.family.count_params, *rest)

    monkeypatch.setattr(exploration, "s3_gradient", by_size)


def trained(folder):
    records = map(json.loads, (folder / "journal.jsonl").read_text().splitlines())
    return [record["key"].split("/")[:2][-1] for record in records if record["kind"] == "training"]


def summary(result, folder, capsys):
    print_summary(result, folder)
    return capsys.readouterr().out


def test_s3_ends_cleanly_where_nothing_fits(job, tmp_path, size_pays, capsys):
    result = tiny.run(job, tmp_path, *TIGHT, "explore.method=s3")
    assert (result["best"], result["search"], result["fits"]) == (None, None, False)
    assert result["backend"] == "native-cpu" and trained(tmp_path) == ["1", "2"]
    shown = summary(result, tmp_path, capsys)
    assert "no subnet fits" in shown and "no final model" in shown and "searched" not in shown
    before = tiny.contents(tmp_path)
    assert tiny.run(job, tmp_path, *TIGHT, "explore.method=s3") == result
    assert tiny.contents(tmp_path) == before
    with pytest.raises(s4ext.S4Error, match="nothing in its last space fits"):
        s4ext.load_model(tmp_path)


def test_backtracking_searches_the_supernet_that_it_already_has(job, tmp_path, size_pays, capsys):
    result = tiny.run(job, tmp_path, *TIGHT, "explore.method=s3-backtrack")
    assert (result["backtracks"], result["space"]) == (2, result["iterations"][0]["space"])
    assert trained(tmp_path) == ["1", "2", "model.safetensors"] and len(result["training"]) == 3
    assert result["search"]["weights"] == "supernets/1/supernet.safetensors"
    best, val = result["best"], s4ext.load_data(job / "data").val
    model = s4ext.Supernet.load(tmp_path / "supernets/1").extract(s4ext.Subnet(**best["subnet"]))
    assert best["inherited_accuracy"] == (model(val.images).argmax(1) == val.labels).double().mean()
    assert "Backtracked 2 steps" in summary(result, tmp_path, capsys)


def test_s3_runs_on_real_scores(job, tmp_path):
    result = tiny.run(job, tmp_path, "explore={method: s3, samples: 6, threshold: 1}")
    assert result["stop_reason"] == "below_threshold" and result["best"]["params"] <= 4500
    assert any(result["iterations"][0]["gradient"].values())


def test_fixed_searches_the_start_space(job, tmp_path, capsys):
    result = tiny.run(job, tmp_path, "explore.method=fixed")
    assert result["iterations"] == [] and trained(tmp_path) == ["1", "model.safetensors"]
    assert re.search(r"searched +8 16 24 +1 2 3", summary(result, tmp_path, capsys))

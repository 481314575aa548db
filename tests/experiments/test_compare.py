"""The comparison of methods, on a job that takes a second."""

import json
import shutil

import numpy as np
import pytest
from filelock import FileLock, Timeout
from scipy import stats

import s4ext
from experiments.compare import statistics, studies, tables
from experiments.compare.__main__ import STUDIES, main, measured
from s4ext.cli.options import load_config
from tests.pipeline import tiny

SETTINGS = ["space.embed_dim=[16, 24]", "budget.params=8k", "retrain.epochs=1", "explore.survey=0"]
SETTINGS += ["explore.samples=4", "search.generations=1", "train.batch_size=64"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return tiny.write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module", autouse=True)
def quick():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(studies, "RANKED_SUBNETS", 6)
        patch.setattr(statistics, "_BOOTSTRAP_DRAWS", 20)
        patch.setattr("s4ext.jobs.write_report", lambda folder: None)
        yield


def compare(job, out, names=("methods",), more=()):
    config, data = [str(job / "tiny.yaml")], str(job / "data")
    main(config, data, out, list(names), 1, overrides=[*SETTINGS, *more])
    return {name: json.loads((out / f"{name}.json").read_text())["tiny"] for name in names}


@pytest.fixture(scope="module")
def found(job):
    return compare(job, job / "out", STUDIES)


def test_an_arm_is_a_run_in_a_folder_of_its_own(job, found, tmp_path):
    (s4,), (fixed,) = found["methods"]["s4"], found["methods"]["fixed"]
    assert fixed["epochs"] == 6 >= max(runs[0]["epochs"] for runs in found["methods"].values())
    alone = tiny.run(job, tmp_path / "s4", *SETTINGS)
    assert (s4["iterations"], s4["winner"]) == (alone["iterations"], alone["best"])
    alone = tiny.run(job, tmp_path / "fixed", *SETTINGS, "explore.method=fixed", "train.epochs=6")
    assert fixed["winner"] == alone["best"]


def test_methods_share_the_start_spaces_winner(found):
    (s4,), (s3,) = found["methods"]["s4"], found["methods"]["s3"]
    assert len(s4["winners"]) > 1 and s4["winners"][0] == s3["winners"][0]
    assert found["warm-start"]["cold"][0] == {k: v for k, v in s4.items() if k != "winners"} | {
        "seconds": pytest.approx(s4["seconds"], abs=0.2)
    }


def test_warm_supernets_are_others_and_front_loading_spends_what_they_save(found):
    (cold,), (warm,) = found["warm-start"].values()
    assert warm["iterations"][0] == cold["iterations"][0]
    assert warm["iterations"][1]["gradient"] != cold["iterations"][1]["gradient"]
    for first, run in [(2, warm), (4, found["front-loaded"]["front-loaded"][0])]:
        assert run["epochs"] == first + sum(bool(each["direction"]) for each in run["iterations"])


def test_under_largest_every_space_fits_whole(found):
    (center,), (largest,) = found["budget-rule"].values()
    assert center["iterations"][0]["share_within"] < 1
    assert {each["share_within"] for each in largest["iterations"]} == {1}


def test_the_ranked_subnets_are_the_start_spaces_with_its_own_images(job, found, tmp_path):
    tiny.run(job, tmp_path, *SETTINGS, "explore.method=fixed")
    supernet, val = s4ext.Supernet.load(tmp_path / "supernets/1"), s4ext.load_data(job / "data").val
    arms = found["ranking"]
    for model, inherited in zip(arms["retrained"], arms["single"][0]["inherited"], strict=True):
        extracted = supernet.extract(s4ext.Subnet(**model["subnet"])).eval()
        assert model["params"] == sum(each.numel() for each in extracted.parameters())
        hits = extracted(val.images).argmax(1) == val.labels
        assert inherited == pytest.approx(hits.double().mean().item())


def test_tau_is_the_share_of_agreeing_pairs_less_the_others(job, found):
    assert statistics.taus([[1, 2, 3, 4], [1, 2, 4, 3]], [5, 6, 7, 8]) == pytest.approx([1, 4 / 6])
    arms = found["ranking"]
    truth = [model["test_accuracy"] for model in arms["retrained"]]
    tau = stats.kendalltau(arms["sandwich"][0]["inherited"], truth).statistic
    row = next(r for r in (job / "out/ranking.md").read_text().splitlines() if "sandwich" in r)
    assert f"| {tau:.2f} (" in row


def test_intervals_and_slopes_agree_with_scipy():
    x, y = np.random.default_rng(0).normal(size=(2, 9))
    low, high = stats.ttest_1samp(y, 0).confidence_interval()
    assert statistics.paired(y.tolist()) == f"{y.mean():+.2f} ({low:+.2f} to {high:+.2f})"
    line = stats.linregress(x, y)
    assert statistics.slopes(x[:, None], y) == [f"{line.slope:+.2f} ± {line.stderr:.2f}"]
    assert statistics.spread([1, 2, 3]) == "2.00 ± 1.00"


def test_a_space_where_nothing_fits_is_a_dash(found):
    (run,) = found["methods"]["s3"]
    lost = run | {"winner": None, "winners": [run["winners"][0], None]}
    by_iteration, outcomes, _ = tables.methods({"tiny": found["methods"] | {"s3": [lost]}})
    assert "| tiny | s3 | 0 | 1 of 1 |" in by_iteration
    assert "| tiny | s3 | 2 | 0 of 1 | - | - |" in by_iteration
    assert "| tiny | s3 | 0 | 0 of 1 | - | - | - |" in outcomes


def test_a_study_is_done_again_only_if_a_setting_has_changed(job, found, tmp_path, monkeypatch):
    shutil.copytree(job / "out", tmp_path / "out")
    monkeypatch.setitem(STUDIES, "move", (lambda start: {"again": []}, lambda results: []))
    assert compare(job, tmp_path / "out", ["move"])["move"] == found["move"]
    assert compare(job, tmp_path / "out", ["move"], ["train.lr=1"])["move"] == {"again": []}


def test_a_start_that_another_process_holds_is_left_to_it(tmp_path):
    start = studies.Start({}, load_config("demo", []), tmp_path / "seed-0", True)
    with FileLock(tmp_path / "seed-0.lock"), pytest.raises(Timeout):
        measured("methods", start, wait=False)


def test_ranking_refuses_a_truth_that_descends_from_one_of_its_supernets(job, tmp_path):
    with pytest.raises(s4ext.S4Error, match="finetune=false"):
        compare(job, tmp_path, ["ranking"], ["retrain.finetune=true"])


def test_a_warm_start_has_one_change_in_gain_for_each_seed(found):
    (run,) = found["warm-start"]["cold"]
    first = run["iterations"][0]

    def with_gains(*gains):
        later = [first | {"gradient": dict.fromkeys(first["gradient"], gain)} for gain in gains]
        return run | {"iterations": [first, *later]}

    arms = {
        "cold": [with_gains(0, 0), with_gains(0), with_gains()],
        "warm": [with_gains(0.01, 0.03), with_gains(0.04), with_gains(0.5)],
    }
    assert f"| 3 of 3 | {statistics.paired([2, 4])} |" in tables.warm_start({"a": arms})[-1]


@pytest.mark.parametrize(
    ("configs", "study", "message"),
    [(["demo", "other/demo.yaml"], "methods", "two have the same"), (["demo"], "tau", "--study")],
)
def test_mistakes_are_refused_before_any_work(tmp_path, configs, study, message):
    with pytest.raises(s4ext.S4Error, match=message):
        main(configs, out=tmp_path / "out", names=[study])
    assert not (tmp_path / "out").exists()

"""The comparison of methods, on a job that takes a second."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import s4ext
from experiments.compare import statistics, tables, trials
from experiments.compare.__main__ import STUDIES, main
from experiments.compare.schedule import Schedule
from experiments.compare.store import Work
from s4ext import load_data, load_model
from s4ext.cli.options import load_config
from s4ext.pipeline.preparation import set_up
from s4ext.pipeline.progress import Progress
from tests.pipeline import tiny
from tests.pipeline.test_job import accuracy

SETTINGS = ["space.embed_dim=[16, 24]", "budget.params=8k", "retrain.epochs=1"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return tiny.write_job(tmp_path_factory.mktemp("job"))


def compare(job, out, studies=("methods",), seeds=1):
    config, data = [str(job / "tiny.yaml")], str(job / "data")
    main(config, data, out, list(studies), seeds, overrides=SETTINGS)
    return {study: json.loads((out / f"{study}.json").read_text())["tiny"] for study in studies}


@pytest.fixture(scope="module")
def found(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trials, "RANKED_SUBNETS", 7)
        patch.setattr(statistics, "_BOOTSTRAP_DRAWS", 20)
        return compare(job, job / "out", STUDIES)


def setup_of(job, *more):
    return set_up(load_config(str(job / "tiny.yaml"), [*SETTINGS, *more], data=str(job / "data")))


def untimed(value):
    if isinstance(value, dict):
        return {key: untimed(each) for key, each in value.items() if key != "seconds"}
    return list(map(untimed, value)) if isinstance(value, list) else value


def test_fixed_is_a_run_with_all_of_the_others_training(job, found, tmp_path):
    (ours,) = found["methods"]["fixed"]
    best = tiny.run(job, tmp_path, *SETTINGS, "explore.method=fixed", "train.epochs=6")["best"]
    assert ours["epochs"] == 6 >= max(runs[0]["epochs"] for runs in found["methods"].values())
    for key in ("subnet", "params", "macs", "inherited_accuracy"):
        assert ours["winner"][key] == best[key], key
    # The study is of retrained models, whichever weights a run delivers.
    model = load_model(tmp_path / "retrained" if best["weights"] == "inherited" else tmp_path)
    assert ours["winner"]["test_accuracy"] == accuracy(model, load_data(job / "data").test)


@pytest.mark.parametrize("method", ["s4", "s3"])
def test_the_first_iteration_is_that_of_a_run(job, found, tmp_path, method):
    settings = *SETTINGS, f"explore.method={method}", "explore.iterations=1"
    (theirs,) = tiny.run(job, tmp_path, *settings)["iterations"]
    assert found["methods"][method][0]["iterations"][0] == theirs


def test_a_space_has_one_supernet_whichever_method_reaches_it(job, found):
    outcomes = (job / "out").glob("supernets/*/outcome.json")
    inputs = [json.loads(path.read_text())["inputs"] for path in outcomes]
    usual = [i for i in inputs if (i["recipe"]["epochs"], i["recipe"]["sampling"]) == (2, "single")]
    assert len({json.dumps(each["space"]) for each in usual}) == len(usual) > 1
    (s4,), (s3,) = found["methods"]["s4"], found["methods"]["s3"]
    assert s4["winners"][0] == s3["winners"][0]
    assert found["warm-start"]["cold"][0]["winner"] == s4["winner"] == s4["winners"][-1]


def test_warm_supernets_are_others_and_cost_less(found):
    (cold,), (warm,) = found["warm-start"].values()
    assert warm["iterations"][0] == cold["iterations"][0]
    assert warm["iterations"][1]["gradient"] != cold["iterations"][1]["gradient"]
    assert warm["epochs"] == 2 + len(warm["spaces"]) - 1


def test_front_loading_spends_the_epochs_of_a_cold_run(found):
    (run,) = found["front-loaded"]["front-loaded"]
    moves = len(run["spaces"]) - 1
    assert moves > 0 and run["epochs"] == 3 * 2 - (2 - moves)


def test_under_largest_every_space_fits_whole(job, found):
    setup, (run,) = setup_of(job), found["budget-rule"]["largest"]
    assert setup.space.share_within(setup.budget) < 1
    for choices in run["spaces"]:
        assert s4ext.SearchSpace(setup.space.family, **choices).share_within(setup.budget) == 1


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


def test_a_space_where_nothing_fits_is_a_dash_and_backtracking_leaves_it(
    job, tmp_path, monkeypatch
):
    measure = s4ext.search.exploration.s3_gradient
    monkeypatch.setattr(
        "s4ext.search.exploration.s3_gradient",
        lambda space, budget, _, *rest: measure(space, budget, space.family.count_params, *rest),
    )
    planned = [("tiny", t) for t in trials.methods([setup_of(job)]) if t.arm.startswith("s3")]
    results = Schedule(tmp_path, Progress()).results(planned)
    (s3,), (back,) = results["tiny"].values()
    assert s3["winner"] is None and s3["backtracks"] == 0 < back["backtracks"]
    assert back["winner"] == [winner for winner in s3["winners"] if winner][-1]
    by_iteration, outcomes, _ = tables.methods(results)
    assert "| tiny | s3 | 2 | 0 of 1 | - | - |" in by_iteration
    assert f"| 1 of 1 | {back['winner']['params']:,} |" in outcomes


def test_finished_work_is_not_done_again(job, found, tmp_path, monkeypatch):
    shutil.copytree(job / "out", tmp_path / "out")
    monkeypatch.setattr("experiments.compare.stages.Networks", None)
    monkeypatch.setattr("experiments.compare.stages.Evaluator", None)
    assert compare(job, tmp_path / "out")["methods"] == found["methods"]


def test_a_training_that_is_cut_off_resumes_to_the_same_result(job, found, tmp_path):
    planned = [("tiny", next(trials.methods([setup_of(job)])))]
    with pytest.raises(KeyboardInterrupt):
        Schedule(tmp_path, tiny.InterruptAt("Train supernet 1", 9)).results(planned)
    assert list(tmp_path.rglob("checkpoint.safetensors"))
    resumed = json.loads(json.dumps(Schedule(tmp_path, Progress()).results(planned)))
    assert untimed(resumed["tiny"]["s4"]) == untimed(found["methods"]["s4"])


def test_a_trial_that_another_process_holds_is_left_to_it(job, tmp_path):
    done = []
    planned = [
        ("a", trials.Trial(arm, setup_of(job), lambda _, a=arm: done.append(a))) for arm in "xy"
    ]
    with Work(tmp_path, "claims", {"study": "s", "start": "a", "number": 0}).held():
        Schedule(tmp_path, Progress()).help_with("s", planned)
    assert done == ["y"]


def test_trials_that_share_no_supernet_are_taken_first(job, tmp_path):
    done = []
    planned = [
        (start, replace(trial, measure=lambda _, key=(trial.arm, start): done.append(key)))
        for start in "ab"
        for trial in trials.methods([setup_of(job)])
    ]
    Schedule(tmp_path, Progress()).help_with("s", planned)
    assert done == [(arm, start) for arm in ("s4", "s3", "fixed") for start in "ab"]


def test_ranking_refuses_a_truth_that_descends_from_one_of_its_supernets(job):
    with pytest.raises(s4ext.S4Error, match="finetune=false"):
        list(trials.ranking([setup_of(job, "retrain.finetune=true")]))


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
        main(configs, out=tmp_path / "out", studies=[study])
    assert not (tmp_path / "out").exists()

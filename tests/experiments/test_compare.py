"""The comparison of methods, on a job that takes a second."""

import json
import shutil

import numpy as np
import pytest
import torch.nn.functional as F
from filelock import FileLock, Timeout
from scipy import stats

import s4ext
from experiments.compare import ranking, statistics, studies, tables
from experiments.compare.__main__ import STUDIES, main, measured
from s4ext.cli.options import load_config
from s4ext.cli.space import start_space
from tests.pipeline import tiny

SETTINGS = ["space.embed_dim=[16, 24]", "budget.params=8k", "retrain.epochs=1", "explore.survey=0"]
SETTINGS += ["explore.samples=4", "search.generations=1", "train.batch_size=64"]
SETTINGS += ["explore.warm_start=true", "retrain.finetune=null"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return tiny.write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module", autouse=True)
def quick():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "SUBNETS", 4)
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
    assert fixed["epochs"] == s4["epochs"] > 3
    alone = tiny.run(job, tmp_path / "s4", *SETTINGS)
    assert (s4["iterations"], s4["winner"]) == (alone["iterations"], alone["best"])
    longer = "explore.method=fixed", f"train.epochs={s4['supernet_epochs']}"
    alone = tiny.run(job, tmp_path / "fixed", *SETTINGS, *longer)
    assert fixed["winner"] == alone["best"]


def test_a_model_of_one_size_gets_more_epochs_than_the_whole_search(job, found):
    (s4,), (alone,) = found["methods"]["s4"], found["methods"]["hand-sized"]
    centre = start_space(load_config(str(job / "tiny.yaml"), SETTINGS), None).center
    assert alone["winner"]["subnet"] == centre.to_dict()
    assert alone["epochs"] == round(s4["epochs"] * s4["seconds"] / s4["training_seconds"])


def test_an_option_changes_only_what_follows_it(found):
    (default,), (uniform,), (cold,), (scratch,), *_ = found["options"].values()
    assert default["iterations"][0] != uniform["iterations"][0]
    assert default["iterations"][0] == cold["iterations"][0]
    assert default["iterations"][1]["gradient"] != cold["iterations"][1]["gradient"]
    assert default["iterations"] == scratch["iterations"]
    assert default["winner"]["validation"] != scratch["winner"]["validation"]


def test_the_ranked_subnets_are_the_start_spaces_with_its_own_images(job, found, tmp_path):
    tiny.run(job, tmp_path, *SETTINGS, "explore.method=fixed")
    supernet, val = s4ext.Supernet.load(tmp_path / "supernets/1"), s4ext.load_data(job / "data").val
    (across,), (near,) = found["ranking"].values()
    inherited = across["inherited"]["anchored"]
    assert inherited != across["inherited"]["single"]
    assert all(8000 * 0.95 / 1.05 <= params <= 8000 for params in near["params"])
    for i, subnet in enumerate(across["subnets"]):
        extracted = supernet.extract(s4ext.Subnet(**subnet)).eval()
        assert across["params"][i] == sum(each.numel() for each in extracted.parameters())
        logits = extracted(val.images)
        hits, loss = logits.argmax(1) == val.labels, F.cross_entropy(logits, val.labels)
        assert inherited["accuracy"][i] == pytest.approx(hits.double().mean().item())
        assert inherited["loss"][i] == pytest.approx(loss.item(), rel=1e-4)


def test_tau_is_the_share_of_agreeing_pairs_less_the_others():
    def seed(loss, alone):
        scores = {"accuracy": [4, 3, 2, 1], "loss": loss}
        inherited = {"anchored": scores, "single": scores | {"accuracy": [1, 2, 3, 4]}}
        own = {"params": [1, 2, 4, 3], "inherited": inherited}
        return own | {"alone": [{"test": accuracy} for accuracy in alone]}

    seeds = [seed([4, 3, 2, 1], [1, 3, 2, 8]), seed([3, 4, 2, 1], [1, 2, 6, 8])]
    rows = ranking.table({"a": {"all": seeds}})[0].splitlines()[4:]
    assert [row.split(" | ")[-1] for row in rows] == [
        *("-1.00, -1.00 |", "1.00, 0.67 |", "1.00, 1.00 |", "1.00, 0.67 |"),
        *("0.67 |", "0.67 |"),
    ]


def test_intervals_agree_with_scipy():
    y = np.random.default_rng(0).normal(size=9)
    low, high = stats.ttest_1samp(y, 0).confidence_interval()
    assert statistics.paired(y.tolist()) == f"{y.mean():+.2f} ({low:+.2f} to {high:+.2f})"
    assert statistics.spread([1, 2, 3]) == "2.00 ± 1.00"


def test_a_space_where_nothing_fits_is_a_dash(found):
    lost = found["methods"]["s4"][0] | {"winner": None}
    outcomes, _ = tables.outcomes({"tiny": found["methods"] | {"s3": [lost]}})
    assert "| tiny | s3 | 0 | 0 of 1 | - | - | - |" in outcomes


def test_a_study_is_done_again_only_if_a_setting_has_changed(job, found, tmp_path, monkeypatch):
    shutil.copytree(job / "out", tmp_path / "out")
    monkeypatch.setitem(STUDIES, "options", (lambda start: {"again": []}, lambda results: []))
    assert compare(job, tmp_path / "out", ["options"])["options"] == found["options"]
    assert compare(job, tmp_path / "out", ["options"], ["train.lr=1"])["options"] == {"again": []}


def test_a_start_that_another_process_holds_is_left_to_it(tmp_path):
    start = studies.Start({}, load_config("demo", []), tmp_path / "seed-0")
    with FileLock(tmp_path / "seed-0.lock"), pytest.raises(Timeout):
        measured("methods", start, wait=False)


@pytest.mark.parametrize(
    ("configs", "study", "message"),
    [(["demo", "other/demo.yaml"], "methods", "two have the same"), (["demo"], "tau", "--study")],
)
def test_mistakes_are_refused_before_any_work(tmp_path, configs, study, message):
    with pytest.raises(s4ext.S4Error, match=message):
        main(configs, out=tmp_path / "out", names=[study])
    assert not (tmp_path / "out").exists()

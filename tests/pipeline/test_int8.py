"""With `evaluate.dtype: int8` only searches run in it, and no result holds a score of theirs."""

import csv
import json

import pytest
import torch

import s4ext
from s4ext.devices import dtype_name
from s4ext.ops.library import fastest_dtype
from s4ext.report import write_report
from s4ext.report.record import read_run
from tests.pipeline import tiny
from tests.pipeline.test_shrink import inputs, shrunk  # noqa: F401

FLOAT = dtype_name(fastest_dtype(torch.device("cpu")))
SETTINGS = ("evaluate.dtype=int8", "search.metric=loss", "search.generations=3")


@pytest.fixture(scope="module")
def screened(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    return folder, tiny.run(job, folder, *SETTINGS, "explore.iterations=1")


def evaluator_and_images(job, path, dtype):
    supernet = s4ext.Supernet.load(path.parent)
    images = s4ext.load_data(job / "data", preprocessing=supernet.preprocessing).val
    return s4ext.Evaluator(supernet, dtype), images


def subnets_of(rows):
    return [s4ext.Subnet.from_dict(row["subnet"]) for row in rows]


def stages_in_int8(folder):
    return {each["stage"] for each in tiny.journal(folder, "scores") if each["dtype"] == "int8"}


def test_a_run_reports_float_scores(job, screened):
    folder, result = screened
    assert (result["dtype"], result["search"]["screened"]) == (FLOAT, True)
    assert stages_in_int8(folder) == {"search"}
    history = result["search"]["history"]
    evaluator, images = evaluator_and_images(job, folder / result["search"]["weights"], None)
    losses = evaluator.loss(subnets_of(history), images).tolist()
    assert [-each["score"] for each in history] == pytest.approx(losses, rel=1e-9)
    (accuracy,) = evaluator.accuracy(subnets_of([result["best"]]), images)
    assert result["best"]["inherited_accuracy"] == accuracy
    page = write_report(folder).read_text()
    assert f"in int8, and scored {len(history)} finalists again in {FLOAT}" in page


def test_search_and_evaluate_keep_the_types_apart_in_one_store(job, screened, command):
    folder, result = screened

    def printed(*arguments):
        status, output, _ = command(*arguments, folder, "--json")
        assert status == 0
        return json.loads(output)

    search = ["search", "--set=search={generations: 3, population: 8, parents: 2}"]
    assert printed(*search, "--dtype", "int8")["screened"]
    assert "screened" not in printed(*search)
    for flags, dtype in (([], None), (["--dtype", "int8"], "int8")):
        found = printed("evaluate", "--random", 20, *flags)
        evaluator, images = evaluator_and_images(job, folder / result["search"]["weights"], dtype)
        accuracies = evaluator.accuracy(subnets_of(found["subnets"]), images).tolist()
        assert [each["accuracy"] for each in found["subnets"]] == accuracies
        table = command("evaluate", folder, "--random", 20, "--csv", *flags)[1].splitlines()
        assert {each["dtype"] for each in (found, *csv.DictReader(table))} == {dtype or FLOAT}
    status, _, errors = command("evaluate", folder, "--dtype", "int8")
    assert status == 2
    assert "--dtype would have no effect" in errors


def test_an_unfinished_run_s_report_names_the_float_type(job, tmp_path):
    stop = tiny.InterruptAt("Search", 2)
    with pytest.raises(KeyboardInterrupt):
        tiny.run(
            job, tmp_path, *SETTINGS, "explore.method=fixed", "explore.survey=0", progress=stop
        )
    assert stages_in_int8(tmp_path) == {"search"}
    assert read_run(tmp_path).dtype != "int8"


def test_a_shrink_screens_its_evolution_alone(inputs, tmp_path):  # noqa: F811
    brief = {"epochs": 0, "finish": {"sequence": False}, "curve": [], "baselines": []}
    brief |= {"explore": {"method": "fixed", "images": 8}, "search": {"work": 600, "population": 3}}
    result = shrunk(inputs, tmp_path, evaluate={"dtype": "int8"}, **brief)
    assert (result["dtype"], result["search"]["screened"]) == (FLOAT, True)
    assert stages_in_int8(tmp_path) == {"search"}
    last, history = tiny.journal(tmp_path, "scores")[-1], result["search"]["history"]
    assert last["dtype"] == FLOAT
    assert result["search"]["guess"] in last["subnets"]
    assert sorted(-each["score"] for each in history) == pytest.approx(sorted(last["divergence"]))

"""`s4ext shrink` under multiply-adds and time, on a tiny model and a pretend clock."""

import json
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import s4ext
from experiments.shrink import speed
from experiments.shrink.parts import Case, Job
from s4ext.latency import LatencyTable, coverage, profiling
from s4ext.latency import table as tables
from s4ext.pipeline import shrink_search
from s4ext.pipeline.shrink_preparation import open_original, timed_space
from s4ext.shrinking.joint import JointGuess
from s4ext.shrinking.settings import ShrinkConfig
from s4ext.times import time_text
from tests.latency.pretend import installed, machine  # noqa: F401
from tests.pipeline import tiny
from tests.pipeline.test_shrink import (  # noqa: F401
    BRIEF,
    FLAGS,
    assert_delivers_the_best,
    by_name,
    inputs,
    one_thread,
    shrunk,
)
from tests.report.pages import Scatter, part, report, rows, text

# ruff: noqa: F811
GUESS = {"explore": {"method": "fixed", "images": 8}, "search": {"work": 0, "images": 16}}
GUESS |= {"epochs": 0, "curve": []}
BY_MACS = {"budget": {"macs": "70%"}, "epochs": 0, "curve": []}
BY_MACS |= {"explore": {"images": 8, "iterations": 1}, "search": {"images": 16}}
TIMED = GUESS | {"budget": {"latency": "70%"}, "finish": {"sequence": False}, "curve": [0.75]}


@pytest.fixture(scope="module", autouse=True)
def brief():
    """Fewer steps in a table, and fewer subnets that stand by."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(profiling, "MOST_STEPS", 0)
        patch.setattr(coverage, "_DRAWS", 32)
        patch.setattr(shrink_search, "_SAFER", (0.75,))
        yield


@pytest.fixture(scope="module")
def finished(inputs):
    return inputs / "out", shrunk(inputs, inputs / "out", **BY_MACS)


@pytest.fixture(scope="module")
def by_time(inputs, finished):
    """Its first winner misses the limit."""
    folder = shutil.copytree(finished[0], inputs / "timed")
    with pytest.MonkeyPatch.context() as patch:
        own = installed(patch)

        def slowdown(_):
            """The table's pieces are exported first, then the original, and then the winner."""
            are_models = [isinstance(each, s4ext.Subnet) for each in own.exported[-3:]]
            return 2 if are_models == [False, True, True] else 1

        own.slowdown = slowdown
        return folder, shrunk(inputs, folder, **TIMED)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "out")


def test_each_means_alone_is_a_baseline_and_the_best_is_delivered(finished):
    result, named = finished[1], by_name(finished[1])
    assert_delivers_the_best(result, "loss")

    def means(name):
        own, whole = named[name], named["original"]
        weights = {key: own["subnet"][key] for key in whole["subnet"]}
        merged = own["patches"][0] - own["patches"][-1]
        return [own["image_size"] < 16, merged > 0, weights != whole["subnet"]]

    assert means("smaller image") == [True, False, False]
    assert means("merging") == [False, True, False]
    assert means("fewer weights") == [False, False, True]
    axes = result["iterations"][0]["gradient"]
    assert {"image_size", "merged_tokens.2", "num_heads.0"} < axes.keys()
    search = result["search"]
    assert (named["searched"]["subnet"] == search["guess"]) == search["guess_stands"]


def test_a_model_with_fewer_of_everything_is_finished_and_the_commands_take_it(
    inputs, folder, command, monkeypatch
):
    tokens = {"image_size": 8, "merged_tokens": [1, 8, 0]}
    mixed = s4ext.Subnet(32, 3, num_heads=[1, 0, 0], mlp_channels=[8, 8, 0], key_dim=6, **tokens)
    monkeypatch.setattr(JointGuess, "best", lambda *_: mixed)
    monkeypatch.setattr(JointGuess, "alone", lambda *_: {})
    listener, budget = tiny.Listener(), {"macs": "4%"}
    result = shrunk(inputs, folder, listener, **GUESS | {"budget": budget, "epochs": 1})
    assert not listener.tasks & {"Collect statistics", "Measure each cut"}
    assert [each["name"] for each in result["finish"]][1:] == ["refitted in sequence", "distilled"]
    assert_delivers_the_best(result, "loss")
    model, best = s4ext.load_model(folder), result["best"]
    assert model.preprocessing.image_size == best["image_size"] == 8
    assert best["patches"] == [4, 3, 2, 2] and list(by_name(result)) == ["original", "searched"]
    assert model.family.count_macs(model.subnet) == best["macs"]
    assert sum(each.numel() for each in model.parameters()) == best["params"]
    (delivered,) = (each["test"] for each in result["comparison"] if each["delivered"])
    scored = json.loads(command("evaluate", folder, "--json")[1])
    assert {name: scored[name] for name in delivered} == pytest.approx(delivered, abs=1e-4)
    assert len(command("predict", folder, inputs / "flat", "--csv")[1].splitlines()) == 81
    assert command("export", folder, "--format", "safetensors")[0] == 0
    kept = part(report(folder), "kept")
    assert f"images of {best['image_size']} px in place of 16" in text(kept)
    assert [int(row[-1]) for row in rows(kept)[1:]] == best["patches"][1:]
    bars = Scatter(part(kept, "merged")).bars("data")
    assert_allclose(bars, list(enumerate(best["patches"][1:])), atol=0.02)


def test_another_revision_keeps_a_finished_shrink_and_redoes_an_unfinished_one(
    inputs, finished, folder, monkeypatch
):
    monkeypatch.setattr("s4ext.pipeline.shrink_job._REVISION", 0)
    assert shrunk(inputs, folder, **BY_MACS) == finished[1]
    for name in ("result.json", "supernets/1/supernet.safetensors"):
        (folder / name).unlink()
    (folder / name).write_text("as that revision made it")
    assert shrunk(inputs, folder, **BY_MACS)["best"] == finished[1]["best"]
    assert (folder / "earlier/1" / name).read_text() == "as that revision made it"


@pytest.mark.parametrize(
    ("settings", "dimensions"),
    [
        ({"budget": {"params": "50%"}}, []),
        ({"budget": {"params": "50%", "latency": "1ms"}}, ["image_size", "merged_tokens"]),
        ({"budget": {"macs": "50%"}, "image_size": 16}, ["merged_tokens"]),
        ({"budget": {"macs": "50%"}, "search": {"merging": False}}, ["image_size"]),
    ],
)
def test_the_budget_and_the_settings_decide_which_tokens_are_searched(inputs, settings, dimensions):
    config = ShrinkConfig.model_validate(settings)
    assert list(open_original(config, inputs / "model", inputs / "new")[1].tokens) == dimensions


def test_a_winner_that_misses_its_time_gives_way(inputs, by_time, tmp_path, machine):
    folder, first = shutil.copytree(by_time[0], tmp_path / "out"), by_time[1]
    winner, timed = s4ext.load_model(folder), first["latency"]
    assert timed["met"] and timed["measured"] <= 0.7 * timed["whole"]["measured"]
    true = machine.true(winner.family, winner.subnet)
    assert first["best"]["measured_latency"] == timed["measured"] == pytest.approx(true, abs=1)
    assert all(each["latency"] <= first["budget"]["latency"] for each in first["comparison"][1:])

    page, whole = report(folder), by_name(first)["original"]
    assert f"{timed['measured'] / whole['measured_latency']:.0%} of its time" in text(page)
    assert time_text(timed["measured"]) in text(part(page, "measured_latency"))
    assert "took too long" in text(page)
    assert rows(part(page, "comparison"))[0][1:3] == ["Predicted", "Measured"]
    (point,) = first["curve"]
    assert f"original {100 * whole['validation']['accuracy']:.3g} at " in text(
        part(page, "size-measured_latency")
    )
    assert point["measured_latency"] == pytest.approx(point["latency"], rel=0.15)

    shutil.rmtree(folder / "store/timing")
    (folder / "model.safetensors").unlink()
    missed = s4ext.Subnet.from_dict(timed["missed"][0]["subnet"])
    machine.slowdown = lambda subnet: 0.5 if subnet == missed else 1
    second = shrunk(inputs, folder, **TIMED)
    assert second["latency"]["met"] and not second["latency"]["missed"]
    assert s4ext.load_model(folder).subnet == missed != winner.subnet
    assert winner.subnet.to_dict() == first["best"]["subnet"]
    (folder / "result.json").unlink()
    (folder / "model.safetensors").unlink()
    unfinished = text(report(folder))
    assert f"at most {time_text(first['budget']['latency'])}" in unfinished
    assert "supernet.extract" not in unfinished


def test_a_table_from_another_machine_predicts_and_nothing_is_timed(
    inputs, by_time, machine, command, monkeypatch
):
    folder = shutil.copytree(by_time[0], "out")
    shutil.rmtree("out/store/timing")
    (stored,) = by_time[0].glob("store/latency/*/record.json")
    (table := LatencyTable(json.loads(stored.read_text())["record"])).save("times.json")
    table.check(timed_space(inputs / "model"))
    monkeypatch.setattr(tables, "machine_of", lambda device: "another")
    own = ["shrink", inputs / "model", "--data", inputs / "new", "--out", folder, "--epochs", 0]
    own += [*FLAGS, *(f"--set={key}={json.dumps(value)}" for key, value in GUESS.items())]
    own += ["--set=finish.sequence=false", "--latency-table", "times.json", "--latency"]
    assert "a target needs a limit" in command(*own[:-1], "--macs", "70%")[2]
    assert "nothing fits in 0.001 ms" in command(*own, "1us")[2]
    assert "meets the budget already" in command(*own, "5s")[2]
    assert "a time such as 20ms" in command(*own, "20")[2]
    status, output, errors = command(*own, "70%")
    assert status == 0 and "of its predicted time" in " ".join(output.split()), errors
    assert not machine.exported and "Measured time" not in text(report(Path(folder)))


def test_the_experiment_times_both_winners_and_the_curve(inputs, by_time, tmp_path, machine):
    folder = shutil.copytree(by_time[0], tmp_path / "out")
    case = Case(str(inputs / "model"), 16, {}, 1, ())
    job = Job(
        case,
        inputs / "new",
        folder,
        0,
        70,
        BRIEF | GUESS | {"finish": {"sequence": False}, "curve": [0.75]},
    )
    [(_, macs)], [(_, runtime)] = (speed.PARTS[name][1](case) for name in ("macs", "pytorch"))
    _, *others = speed.for_speed(job, macs)
    names = {row["name"].partition(": ")[2] for row in others}
    assert {"smaller image alone", "merging alone", "fewer weights alone", "joint search"} <= names
    assert list(by_name(json.loads((folder / "result.json").read_text())))[1] == "fewer weights"
    assert all(row["macs"] <= 0.7 for row in others)
    whole, joint, by_macs, *curve = speed.for_speed(job, runtime)
    assert whole["time"] == whole["share"] == 1 and joint["time"] <= 0.7
    assert by_macs["subnet"] == others[-1]["subnet"] and curve[-1]["time"] < 0.85

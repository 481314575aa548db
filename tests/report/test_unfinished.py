"""A run that is cut off anywhere has a report, which shows no more than was measured."""

import re

import pytest

import s4ext
from s4ext.report import moves, progress
from s4ext.report.state import read_state
from tests.report.pages import cut, loaded_model, part, records, report, rows, text

MODEL = "model.safetensors"


def lines_through(folder, **fields):
    """How many lines the journal has once the first record with these fields is written."""
    return next(
        n for n, record in enumerate(records(folder), 1) if fields.items() <= record.items()
    )


def test_every_cut_is_on_the_way_to_the_result(finished, tmp_path):
    folder, result = finished
    final = [space.choices for space in moves.path(read_state(folder))]
    losses = {each["weights"]: each["loss"] for each in result["training"]}
    ranks, seen = {"not begun": 0, "unfinished": 1, "finished": 2}, []
    for lines in range(1, len(records(folder)) + 1):
        run = read_state(cut(folder, tmp_path, lines))
        seen.append([ranks[step.status] for step in progress.steps(run)])
        assert seen[-1] == sorted(seen[-1], reverse=True) and seen[-1].count(1) <= 1
        assert run.iterations == result["iterations"][: len(run.iterations)]
        spaces = [space.choices for space in moves.path(run)]
        assert spaces == final[: len(spaces)] and run.searched in (None, result["space"])
        for training in run.trainings:
            assert training.losses == losses[training.weights][: len(training.losses)]
            assert training.epochs == len(losses[training.weights])
        for name, accuracy in run.best.accuracies.items() if run.best else ():
            expected = result["best"][name], result["best"]["standard_error"][name]
            assert (accuracy.share, accuracy.error) == expected
    assert seen == sorted(seen) and (seen[0], seen[-1]) == ([1, 0, 0, 0], [2, 2, 2, 2])
    assert len(run.best.accuracies) == 3 and run.warnings == result["warnings"]


@pytest.mark.parametrize(
    ("last", "said", "absent"),
    [
        ({"kind": "s4ext-run"}, "Explore: unfinished 0 of at most 2 iterations", "training"),
        ({"kind": "epoch"}, "supernet 1 has 1 of 2 epochs", "gradients"),
        ({"kind": "scores"}, "Search: not begun", "gradients"),
        ({"kind": "iteration"}, "Retrain: not begun", "search"),
        ({"stage": "search"}, "Search: unfinished", "search"),
    ],
)
def test_before_the_search_ends_there_is_no_model(finished, tmp_path, last, said, absent):
    page = report(cut(finished[0], tmp_path, lines_through(finished[0], **last)))
    assert text(page.find(".//h1")) == "Unfinished run: no ViT has been chosen yet"
    assert said in text(part(page, "progress"))
    assert part(page, absent) is None and part(page, "model") is None


def test_during_retraining_there_are_only_inherited_scores(finished, job, tmp_path):
    folder, result = finished
    page = report(cut(folder, tmp_path, lines_through(folder, weights=MODEL, number=3)))
    assert "Retrain: unfinished 3 of 4 epochs Test: not begun" in text(part(page, "progress"))
    assert not re.search(r"\d", text(part(page, "test_accuracy")))
    assert "accuracy" not in text(page.find(".//h1"))
    loss = result["training"][-1]["loss"][2]
    assert rows(part(page, "training"))[-1] == ["The final model", "3 of 4", f"{loss:.3f}"]
    test = s4ext.load_data(job / "data").test
    inherited = float((loaded_model(page)(test.images).argmax(1) == test.labels).double().mean())
    assert f"{inherited:.0%}" in text(part(page, "inherited_test_accuracy"))


def test_an_untested_final_model_loads(finished, job, tmp_path):
    folder, result = finished
    page = report(cut(folder, tmp_path, lines_through(folder, key=MODEL)))
    assert "not measured yet" in text(part(page, "test_accuracy"))
    test = s4ext.load_data(job / "data").test
    hits = loaded_model(page)(test.images).argmax(1) == test.labels
    assert hits.double().mean() == result["best"]["test_accuracy"]


def test_time_so_far_counts_each_epoch_and_call_once(finished, tmp_path):
    every = records(finished[0])
    run = read_state(cut(finished[0], tmp_path, len(every)))
    spent = sum(record["seconds"] for record in every if record["kind"] in ("epoch", "scores"))
    assert sum(run.seconds.values()) == pytest.approx(spent)
    assert list(run.seconds) == ["train_supernets", "explore", "search", "retrain", "test"]

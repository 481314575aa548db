"""A run that is cut off anywhere has a report, which shows no more than was measured."""

import re
from pathlib import Path

import pytest

import s4ext
from s4ext.report.record import read_run
from tests.report.pages import cut, loaded_model, part, records, report, text

MODEL = "model.safetensors"
STORED = sorted(Path(__file__).parents[1].glob("stored/*/*finished"))


def lines_through(folder, **fields):
    """How many lines the journal has once the first record with these fields is written."""
    return next(
        n for n, record in enumerate(records(folder), 1) if fields.items() <= record.items()
    )


def test_every_cut_is_on_the_way_to_the_result(finished, tmp_path):
    folder, result = finished
    final = [space.choices for space in read_run(folder).spaces]
    losses = {each["weights"]: each["loss"] for each in result["training"]}
    ranks, seen = {"not begun": 0, "unfinished": 1, "finished": 2}, []
    for lines in range(1, len(records(folder)) + 1):
        run = read_run(cut(folder, tmp_path, lines))
        seen.append([ranks[status] for _, status, _ in run.progress])
        assert run.iterations == result["iterations"][: len(run.iterations)]
        assert [space.choices for space in run.spaces] == final[: len(run.spaces)]
        for each in run.training:
            assert each["loss"] == losses[each["weights"]][: len(each["loss"])]
            assert each["epochs"] in (None, len(losses[each["weights"]]))
        for name in (run.best or {}).keys() & result["best"].keys() - {"standard_error"}:
            assert run.best[name] == result["best"][name]
    assert seen == sorted(seen) and (seen[0], seen[-1]) == ([1, 0, 0, 0], [2, 2, 2, 2])
    assert run.best == result["best"] and run.spaces == read_run(folder).spaces
    assert run.warnings == result["warnings"]


@pytest.mark.parametrize(
    ("last", "said", "absent"),
    [
        ({"kind": "s4ext-run"}, "Explore: unfinished 0 iterations", "training"),
        ({"kind": "epoch"}, "supernet 1 has 1 of 2 epochs", "gradients"),
        ({"kind": "iteration"}, "1 iteration Search: not begun", "search"),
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
    assert "the final model has 3 of 4 epochs Test: not begun" in text(part(page, "progress"))
    assert not re.search(r"\d", text(part(page, "test_accuracy")))
    assert "accuracy" not in text(page.find(".//h1"))
    loss = result["training"][-1]["loss"][2]
    assert f"the final model ends at {loss:.4g}" in text(part(page, "training"))
    test = s4ext.load_data(job / "data").test
    inherited = float((loaded_model(page)(test.images).argmax(1) == test.labels).double().mean())
    assert f"{inherited:.0%}" in text(part(page, "inherited_test_accuracy"))


def test_time_so_far_counts_each_epoch_and_call_once(finished, tmp_path):
    every = records(finished[0])
    run = read_run(cut(finished[0], tmp_path, len(every)))
    spent = sum(record["seconds"] for record in every if record["kind"] in ("epoch", "scores"))
    assert sum(own["seconds"] for own in run.timings.values()) == pytest.approx(spent)


@pytest.mark.parametrize("folder", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_versions_folder_has_a_report(folder, tmp_path):
    page = report(folder, tmp_path / "report.html")
    assert ("Unfinished" in text(page.find(".//h1"))) == (folder.name == "unfinished")
    assert part(page, "training") is not None and part(page, "spaces") is not None

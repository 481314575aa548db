"""`s4ext report`, and what writing a report leaves alone."""

import json
import os
import shutil

import matplotlib
import pytest
from filelock import FileLock

from s4ext.report import write_report
from tests.cli.test_imports import python
from tests.pipeline import tiny
from tests.report.pages import cut, loaded_model, part, records, report, rewrite_result, text

MARKUP = "<script>alert(1)<script> &amp; \"'$\\frac{$ {{ 1 }}"


def test_it_reads_a_locked_folder_and_keeps_a_torn_line(command, finished, tmp_path):
    folder = cut(finished[0], tmp_path / "run", 4)
    before = tiny.contents(folder)
    with FileLock(folder / ".s4ext.lock"):
        assert command("report", "run") == (0, "The report is run/report.html\n", "")
    after = tiny.contents(folder)
    assert b"Unfinished run" in after.pop("report.html") and after == before


def test_out_leaves_the_folder_alone(command, copied, tmp_path):
    before = tiny.contents(copied)
    status, out, _ = command("report", copied, "--out", "new/page.html", "--json")
    assert (status, json.loads(out)) == (0, {"report": "new/page.html"})
    assert (tmp_path / "new/page.html").stat().st_size and tiny.contents(copied) == before


def test_a_run_writes_its_report_and_names_it(command, copied, job):
    status, out, _ = command("run", job / "tiny.yaml", "--data", job / "data", "--out", "copy")
    assert status == 0 and "The report is copy/report.html" in out
    assert (copied / "report.html").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["copy/result.json"], "is a file: pass the run's folder"),
        (["copy/supernets"], "holds no run's journal.jsonl"),
        (["copy", "--out", "copy/journal.jsonl"], "ends in .html"),
        (["copy", "--out", "."], "ends in .html"),
        (["copy", "--out", "copy/result.json/page.html"], "pass another --out"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(command, copied, tmp_path, arguments, message):
    before = tiny.contents(tmp_path)
    status, out, err = command("report", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert tiny.contents(tmp_path) == before


def test_the_bytes_depend_on_the_folder_alone(copied, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fresh = (
        "import pathlib, sys, s4ext.report\n"
        "s4ext.report.write_report(pathlib.Path('copy'), pathlib.Path('fresh.html'))\n"
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    python("-c", fresh)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "svg.hashsalt": "theirs"}):
        settings = matplotlib.rcParams.copy()
        assert write_report(copied).read_bytes() == (tmp_path / "fresh.html").read_bytes()
        assert matplotlib.rcParams.copy() == settings


@pytest.mark.parametrize("name", [MARKUP, "two  spaces\nand a line, grün \\n"])
def test_odd_paths_and_names_stay_text(finished, tmp_path, name):
    folder = shutil.copytree(finished[0], tmp_path / name)
    header = records(folder)[0]
    names = [MARKUP, "</ol></html>", os.fsdecode(b"caf\xe9")]
    rewrite_result(folder, lambda result: result.update(class_names=names))
    header["config"]["data"] = MARKUP
    (folder / "journal.jsonl").write_text(json.dumps(header) + "\n")
    page = report(folder)
    assert loaded_model(page).subnet.to_dict() == finished[1]["best"]["subnet"]
    assert [text(each) for each in part(page, "classes")] == [MARKUP, "</ol></html>", r"caf\udce9"]
    assert f"on {MARKUP}, with" in text(page.find(".//header")) and page.find(".//script") is None
    assert page.find(".//title").text == f"{name}: s4ext report"

import re
import runpy
import sys

import pytest

import s4ext
from tests.building import ROOT

pytest.importorskip("optuna")


def test_the_study_scores_batches_and_reports_its_best_within_the_budget(monkeypatch, capsys):
    accuracy, calls = s4ext.Evaluator.accuracy, []

    def recorded(evaluator, subnets, data):
        calls.append(accuracy(evaluator, subnets, data))
        return calls[-1]

    monkeypatch.setattr(s4ext.Evaluator, "accuracy", recorded)
    options = "--epochs 1 --batches 2 --batch-size 8 --max-params 20000"
    monkeypatch.setattr(sys, "argv", ["optuna_study.py", *options.split()])
    runpy.run_path(str(ROOT / "examples/optuna_study.py"), run_name="__main__")

    output = capsys.readouterr().out
    *batches, test = calls
    assert len(batches) == 2
    assert 2 < sum(map(len, batches)) < 16
    assert "Best of 16 trials" in output
    assert int(re.search(r"Parameters: (\d+)", output)[1]) <= 20_000
    assert f"Validation accuracy: {max(max(batch) for batch in batches):.1%}" in output
    assert test.item() > 0.3

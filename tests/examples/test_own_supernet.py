import re
import runpy
import sys

from tests.building import ROOT


def test_every_subnet_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["own_supernet.py", "--steps", "60"])
    runpy.run_path(str(ROOT / "examples/own_supernet.py"), run_name="__main__")
    accuracies = [float(each) for each in re.findall(r": ([\d.]+)%", capsys.readouterr().out)]
    assert len(accuracies) == 8
    assert min(accuracies) > 40
    assert len(set(accuracies)) > 1

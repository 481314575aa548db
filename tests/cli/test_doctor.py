import json

import torch

from s4ext.ops import library
from s4ext.ops.kernels import Kernels


def test_every_code_path_is_checked(command):
    status, out, _ = command("doctor", "--json")
    report = json.loads(out)
    assert status == 0 and report["passed"]
    assert torch.__version__.startswith(report["versions"]["torch"])
    targets = {check["target"] for check in report["checks"]}
    assert targets >= {f"cpu {name}" for name in library.instruction_sets()}


def test_a_wrong_kernel_is_named_and_fails_the_command(command, monkeypatch):
    correct = Kernels.norm
    monkeypatch.setattr(Kernels, "norm", lambda *arguments: correct(*arguments) * 1.05)
    status, out, _ = command("doctor")
    assert status == 1 and "FAILED" in out
    assert "norm on cpu portable in float32: the error is" in out and "linear on" not in out

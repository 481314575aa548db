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


def test_a_kernel_that_cannot_launch_is_reported_with_the_cause(command, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA could not launch a kernel")

    monkeypatch.setattr(Kernels, "norm", fail)
    status, out, _ = command("doctor")
    assert status == 1 and "norm on cpu portable in float32: CUDA could not launch" in out

"""Faults that no run on a CPU shows. Each is planted, and has to be caught."""

import re
import signal
from functools import partial

import pytest
import torch

from s4ext.training.trainer import Trainer
from tests.pipeline.processes import signal_in_stage
from tests.pretend_gpu import fashion
from tests.pretend_gpu.agreement import check_run
from tests.pretend_gpu.fashion import kernels

NATIVE = "--set=evaluate.backend=native"
FIXED = "--set=explore.method=fixed"
SHORT = ["--set=train.epochs=1", "--set=retrain.epochs=1", FIXED, NATIVE]


def forget_the_device_of_zeros():
    zeros = torch.zeros
    torch.zeros = lambda *sizes, device=None, **options: zeros(*sizes, **options)


def forget_to_copy_to_the_host():
    torch.Tensor.cpu = lambda tensor: tensor


def leave_the_optimiser_on_the_host():
    restore = Trainer.restore

    def restore_on_the_host(trainer, state):
        restore(trainer, state)
        for moments in trainer._optimizer.state.values():
            moments.update({name: value.cpu() for name, value in moments.items()})

    Trainer.restore = restore_on_the_host


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (forget_the_device_of_zeros, "on the same device"),
        (forget_to_copy_to_the_host, "cuda:0 device type tensor to numpy"),
    ],
)
def test_a_device_mix_up_passes_on_the_cpu_and_is_caught_on_the_gpu(job, tmp_path, mistake, error):
    on_cpu = fashion.run(job, tmp_path / "cpu", *SHORT, "--device=cpu", prepare=mistake)
    on_gpu = fashion.run(job, tmp_path / "gpu", *SHORT, prepare=mistake)
    assert on_cpu.status == 0 and not on_cpu.calls, on_cpu.output
    assert on_gpu.status == 1 and error in on_gpu.output, on_gpu.output


def test_a_mix_up_in_a_resume_is_caught(job, tmp_path):
    fashion.run(
        job, tmp_path, prepare=partial(signal_in_stage, signal.SIGKILL, "train_supernets", 12)
    )
    ended = fashion.run(job, tmp_path, prepare=leave_the_optimiser_on_the_host)
    assert ended.status == 1 and "on the same device" in ended.output, ended.output


def test_an_illegal_address_ends_a_run_that_trusts_the_kernels(job, tmp_path):
    ended = fashion.run(job, tmp_path, *SHORT, bugs={"attention": "illegal address"})
    assert ended.status == 1 and "illegal memory access" in ended.output, ended.output
    assert not (tmp_path / "out/result.json").exists()


def test_wrong_sums_fail_the_comparison_with_the_cpu(job, tmp_path):
    ended = fashion.run(job, tmp_path, FIXED, NATIVE, bugs={"fused_mlp": "wrong sums"})
    assert ended.status == 0, ended.output
    with pytest.raises(AssertionError, match="differ from the CPU's"):
        check_run(job, tmp_path)


@pytest.mark.parametrize(
    ("bug", "cause"), [("illegal address", "illegal memory access"), ("wrong sums", "is allowed")]
)
def test_under_auto_a_faulting_kernel_costs_one_warning(job, tmp_path, bug, cause):
    ended = fashion.run(job, tmp_path, FIXED, bugs={"fused_mlp": bug})
    assert ended.status == 0, ended.output
    (warning,) = re.findall(r"(?im)^warning.*", ended.output)
    assert "native mlp kernels failed" in warning and cause in warning
    assert "fused_mlp" in kernels(ended.probed) - kernels(ended.calls)
    assert "attention" in kernels(ended.calls)
    assert check_run(job, tmp_path)["backend"] == "mixed-cuda"


def test_doctor_names_a_faulting_kernel(tmp_path):
    ended = fashion.s4ext(tmp_path, "doctor", bugs={"depthwise": "illegal address"})
    assert ended.status == 1 and "Traceback" not in ended.output, ended.output
    assert re.search(r"depthwise on cuda:0.*illegal memory access", ended.output), ended.output

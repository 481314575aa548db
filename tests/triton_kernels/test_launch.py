import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from s4ext.errors import S4Error
from s4ext.ops.operands import Layer, Norm
from s4ext.ops.triton_operators import why_unsupported
from tests.building import ROOT
from tests.triton_kernels.conftest import WatchedOperators, needs_compiler, needs_triton

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def run_python(*arguments, **environment):
    command, environment = [sys.executable, *arguments], {**os.environ, **environment}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def build_driver_stub(folder):
    """Whatever else Triton's source names in the driver succeeds, and does nothing."""
    backend = Path(find_spec("triton").origin).parent / "backends" / "nvidia"
    source = (backend / "driver.c").read_text() + (backend / "driver.py").read_text()
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", source)))
    rest = [
        f"__attribute__((weak)) int {n}{v}() {{ return 0; }}" for n in names for v in ("", "_v2")
    ]
    (folder / "rest.c").write_text("\n".join(rest))
    sources = [Path(__file__).with_name("driver_stub.c"), folder / "rest.c"]
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{backend / 'include'}"]
    subprocess.run(["gcc", *options, *sources, "-o", folder / "libcuda.so.1"], check=True)


@needs_compiler
def test_launches_reach_the_driver_whole_and_new_sizes_compile_nothing(tmp_path):
    build_driver_stub(tmp_path)
    folders = dict.fromkeys(
        ["LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"], tmp_path
    )
    run_python("-m", "tests.triton_kernels.stubbed_launches", **folders)


def test_a_machine_with_no_triton_scores_and_says_why_it_has_no_kernels():
    script = """
import sys
sys.modules["triton"] = None
import torch, s4ext
from s4ext.ops.triton_operators import why_unsupported
assert why_unsupported(torch.device("cuda"), torch.bfloat16) == "Triton is not installed"
family = s4ext.ViT(image_size=8, patch_size=4, num_classes=3, head_dim=8)
space = s4ext.SearchSpace(family, embed_dim=(16,), depth=(1,), num_heads=(1,), mlp_ratio=(2,))
for backend in ("auto", "torch"):
    evaluator = s4ext.Evaluator(s4ext.Supernet(space), backend=backend)
    assert evaluator.logits([space.largest], torch.randn(2, 3, 8, 8)).isfinite().all()
"""
    run_python("-c", script)


@needs_triton
@pytest.mark.parametrize(
    ("interpret", "device", "dtype", "capability", "compiler", "reason"),
    [
        ("", CUDA, torch.bfloat16, (9, 0), "gcc", None),
        ("", CUDA, torch.float16, (8, 6), "gcc", None),
        ("", CUDA, torch.float16, (7, 5), "gcc", "this card has 7.5"),
        ("", CUDA, torch.float32, (9, 0), "gcc", "not torch.float32"),
        ("", CUDA, torch.bfloat16, (9, 0), None, "C compiler"),
        ("", CPU, torch.float16, None, "gcc", "need an NVIDIA GPU"),
        ("1", CPU, torch.float16, None, None, None),
        ("1", CUDA, torch.bfloat16, (9, 0), "gcc", "interpreter"),
    ],
)
def test_support_is_known_without_importing_triton(
    monkeypatch, interpret, device, dtype, capability, compiler, reason
):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(shutil, "which", lambda name: compiler)
    answer = why_unsupported(device, dtype)
    assert answer is None if reason is None else reason in answer
    assert "triton" not in sys.modules


def ones(*shape, dtype=torch.float16, device="meta"):
    return torch.ones(shape, dtype=dtype, device=device)


X, LAYER = ones(4, 8), Layer(ones(8, 8), ones(8))


@needs_triton
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.linear(X, LAYER, 9), r"weight .* no slice of \[9, 8\]"),
        (lambda ops: ops.linear(ones(4, 9), LAYER, 8), r"weight .* no slice of \[8, 9\]"),
        (lambda ops: ops.linear(X, Layer(LAYER.weight, ones(7)), 8), "bias .* no slice"),
        (lambda ops: ops.linear(X, LAYER, 8, norm=Norm(ones(8), ones(7), 1e-5)), "norm's bias"),
        (lambda ops: ops.linear(X, LAYER, 8, residual=ones(4, 7)), "residual .* no slice"),
        (lambda ops: ops.linear(X, LAYER, 8, residual=ones(3, 8)), "3 rows do not repeat"),
        (lambda ops: ops.linear(X.bfloat16(), LAYER, 8), "input is torch.bfloat16"),
        (lambda ops: ops.linear(ones(4, 8, device="cpu"), LAYER, 8), "on meta, .* on cpu"),
        (lambda ops: ops.linear(ones(2**31, 8), LAYER, 8), "past the limit"),
        (lambda ops: ops.partial_sums(X, LAYER, [8, 4], 8, None), "ascend"),
        (lambda ops: ops.partial_sums(X, LAYER, [], 8, None), "ascend"),
        (lambda ops: ops.partial_sums(X[:, :4], LAYER, [8], 8, None), "input .* no slice"),
        (lambda ops: ops.partial_sums(X, LAYER, [8], 8, ones(3, 8)), "residual .* no slice"),
    ],
)
def test_what_a_kernel_would_misread_is_refused_before_any_launch(call, message):
    ops = WatchedOperators(run=False)
    with pytest.raises(S4Error, match=message):
        call(ops)
    assert not ops.variants

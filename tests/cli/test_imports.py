"""What a fresh interpreter loads."""

import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import s4ext

IMPORT = """
import logging, os, random, signal, sys, warnings
import numpy, torch

def settings():
    return (
        torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
        torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate(),
        numpy.geterr(), list(warnings.filters), sys.excepthook, dict(os.environ),
        logging.root.level, list(logging.root.handlers), signal.getsignal(signal.SIGINT),
        torch.backends.cudnn.benchmark, torch.backends.mkldnn.enabled, torch.get_default_device(),
        (torch.tensor(1e-40) * 1).item(),  # zero if denormals are flushed
    )

before = settings()
from s4ext import *
assert settings() == before
assert not torch.cuda.is_initialized()
assert torch.ops.s4ext.instruction_set()
print(*sys.modules)
"""

HELP = """
import sys
from s4ext.cli import app
commands = [[each.callback.__name__] for each in app.registered_commands]
for command in [[], *commands]:
    assert app([*command, "--help"], standalone_mode=False) == 0
app(["presets"], standalone_mode=False)
print(*sys.modules)
"""

BENCH_AND_DOCTOR = """
import sys
sys.modules["pydantic"] = None
# Past typer's parser, whose newer releases need pydantic themselves.
from s4ext.bench import suite
from s4ext.cli import bench, doctor
from tests.bench.test_suite import TOY
suite.ROWS["small-uniform"] = lambda *rest: suite._uniform(TOY, *rest)
bench(["small-uniform"], device="cpu", rounds=1)
doctor()
print(*sys.modules)
"""


def python(*arguments):
    home = Path(s4ext.__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": str(home)}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_importing_changes_no_setting_and_loads_no_extras():
    loaded = set(python("-c", IMPORT).stdout.split())
    assert "s4ext.search" in loaded
    assert not loaded & {"typer", "rich", "matplotlib", "jinja2", "timm", "pyarrow"}
    assert not loaded & {"transformers", "onnx", "onnxscript", "onnxruntime", "torch._dynamo"}


def test_the_package_says_that_it_is_typed():
    assert files("s4ext").joinpath("py.typed").is_file()


def test_help_waits_for_no_large_library():
    printed, _, loaded = python("-c", HELP).stdout.strip().rpartition("\n")
    assert printed.count("Usage:") > 10 and "s4ext.cli.predict" in loaded
    assert not set(loaded.split()) & {"torch", "numpy", "PIL", "scipy", "matplotlib", "jinja2"}


def test_bench_and_doctor_need_neither_pydantic_nor_the_reports_libraries():
    printed = python("-c", BENCH_AND_DOCTOR).stdout
    assert "checks passed" in printed and not set(printed.split()) & {"matplotlib", "jinja2"}

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from ctypes import c_float
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import s4ext
from s4ext.bench.peers import packages, race, suite, timing, tuning
from s4ext.bench.peers.engine import PyTorch
from s4ext.bench.peers.graph import Form, subnet_graph
from s4ext.bench.peers.results import Result, ratios_of
from s4ext.bench.peers.task import Task
from s4ext.bench.peers.tensor_rt import TensorRt
from s4ext.export.onnx_file import open_session
from s4ext.ops.kernels import Kernels
from tests.bench.toy import CPU, FAMILY, TOY, run_command
from tests.targets import needs_gpu

if reason := packages.why_missing("onnxruntime"):
    pytest.skip(reason, allow_module_level=True)
needs_openvino = pytest.mark.skipif(bool(packages.why_missing("openvino")), reason="needs openvino")
UNEVEN = s4ext.Subnet(16, 2, (2, 1), (1, 2.5))


@pytest.fixture(autouse=True)
def little_work(monkeypatch):
    monkeypatch.setattr(import_module("s4ext.bench.workloads"), "SMALL", TOY)
    monkeypatch.setattr(suite, "RANDOM_SUBNETS", 5)
    monkeypatch.setattr(timing, "time", SimpleNamespace(process_time=float, sleep=id))


@pytest.fixture(scope="module")
def task():
    """With weights so large that each branch, and each attention map, shows in the logits."""
    task = Task(TOY, CPU.device)
    for name, weight in task.supernet.named_parameters():
        if name.endswith(".weight") and weight.dim() > 1:
            weight *= weight[0].numel() ** -0.5 / weight.std()
    return task


def error_of(task, logits):
    expected = task.supernet(task.images, UNEVEN)
    return float((torch.as_tensor(logits) - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("form", "least", "most"),
    [
        *((Form(4, attention=kind), 0, 1e-5) for kind in ("matmul", "onnx", "contrib")),
        (Form(4, torch.float16), 1e-5, 5e-3),
        *((Form(4, int8=kind), 1e-3, 0.05) for kind in ("qdq", "dynamic", "static")),
        (Form(4, attention="int8", int8="qdq"), 1e-3, 0.05),
    ],
)
def test_each_form_of_graph_computes_the_supernets_logits_in_its_type(task, form, least, most):
    session = open_session(subnet_graph(task.supernet, UNEVEN, form, task.images))
    assert least < error_of(task, session.run(None, {"images": task.images.numpy()})[0]) < most


@pytest.mark.parametrize("name", ["onnxruntime", pytest.param("openvino", marks=needs_openvino)])
def test_streams_keep_the_batches_in_order(task, name):
    engine = suite.ENGINES[name](task.supernet, task.images)
    engine.threads = 2
    run = engine.load(UNEVEN, "fp32", {"batch": 1, "streams": 2, "attention": "matmul"})
    assert error_of(task, torch.cat(run(task.images.split(1)))) < 1e-5


@needs_openvino
def test_openvino_multiplies_integers_in_int8(task):
    engine = suite.ENGINES["openvino"](task.supernet, task.images)
    core, compiled = engine._core, []
    engine._core = mock.Mock(wraps=core)
    engine._core.compile_model = lambda *a: compiled.append(core.compile_model(*a)) or compiled[0]
    run = engine.load(UNEVEN, "int8", {"batch": 4, "streams": 1, "floats": "fp32"})
    assert error_of(task, run([task.images])[0]) < 0.05
    layers = [op.get_rt_info() for op in compiled[0].get_runtime_model().get_ops()]
    types = [
        layer["runtimePrecision"].astype(str)
        for layer in layers
        if layer["layerType"].astype(str) == "FullyConnected"
    ]
    # The stem and six in each block. The head stays float.
    assert sum(each in ("u8", "i8") for each in types) == 1 + 2 * 6


@pytest.mark.parametrize(("dtype", "off"), [("fp32", 1e-3), ("bf16", 0.1), ("int8", 0.11)])
def test_wrong_logits_are_refused(task, dtype, off):
    logits = task.supernet(task.checked_images(3), UNEVEN)
    assert task.check(logits, UNEVEN, dtype) < 1e-5
    for wrong in (logits * (1 + off), logits.roll(1, 0), logits * torch.nan):
        with pytest.raises(s4ext.BackendError, match="disagree"):
            task.check(wrong, UNEVEN, dtype)


class Pretend(PyTorch):
    """Its calls take no time, and say how long they took."""

    name, clock = "pretend", SimpleNamespace(seconds=0)

    def types(self):
        return ["fp32"]

    def choices(self, dtype):
        return {"streams": (1, 2), "mode": ("slow", "wrong", "broken", "fast")}

    def load(self, subnet, dtype, settings):
        if settings["mode"] == "broken":
            raise RuntimeError("no such\nmode")
        run = super().load(subnet, dtype, settings)
        speed = settings["streams"] * {"slow": 1, "fast": 3, "wrong": 100}[settings["mode"]]
        speed *= 5 if settings["batch"] == 2 else 1
        self.clock.seconds += 7

        def timed(batches):
            work = FAMILY.count_macs(subnet) / FAMILY.count_macs(TOY.space.center)
            self.clock.seconds += work * sum(map(len, batches)) / speed
            return [logits + (settings["mode"] == "wrong") for logits in run(batches)]

        return timed


@pytest.fixture
def pretend_clock(monkeypatch):
    def seconds(work, device):
        Pretend.clock.seconds = 0
        work()
        return Pretend.clock.seconds or 1

    monkeypatch.setattr(timing, "seconds", seconds)


def test_the_fastest_settings_that_are_right_win(task, pretend_clock):
    settings, trials = tuning.best_settings(task, Pretend(task.supernet, task.images), "fp32")
    assert settings == {"batch": 2, "streams": 2, "mode": "fast"}
    failures = {trial.settings["mode"]: trial.failure for trial in trials if trial.failure}
    assert failures["broken"] == "no such mode" and "disagree" in failures["wrong"]
    assert max(trial.rate or 0 for trial in trials) == pytest.approx(30)


def test_a_peer_is_scaled_by_arithmetic_and_charged_for_each_subnet(task, pretend_clock):
    contest, subnets = race.Race(task, "native", print), TOY.uniform_subnets()
    contest.enter(Pretend, ["fp32"])
    ours, theirs = contest.row("toy", subnets, ["fp32"], rounds=2).results
    rate = 30 * FAMILY.count_macs(TOY.space.center) / FAMILY.count_macs(subnets).mean()
    assert theirs.rates == pytest.approx([rate] * 2)
    assert theirs.setup_seconds == pytest.approx(7, abs=0.05)
    assert theirs.rate_with_setup[100] == pytest.approx(100 / (7 + 100 / rate), rel=0.01)
    assert ours.rate == len(subnets) * TOY.on_cpu.images_for_many


def test_ratios_are_to_the_fastest_of_each_kind():
    results = [
        Result.of(engine, dtype, rates, (setup, 0), 0, {})
        for engine, dtype, rates, setup in [
            ("s4ext", "fp32", [20, 30, 40], 0),
            ("s4ext", "int8", [100, 100, 100], 0),
            ("a", "fp32", [10, 10, 40], 0),
            ("b", "fp32", [5, 5, 50], 0),
            ("a", "bf16", [50, 50, 50], 18),
            ("pytorch", "fp32", [80, 80, 80], 0),
        ]
    ]
    ratios = {each.against: each for each in ratios_of(results)}
    assert {name: (each.ours, each.theirs, each.ratio) for name, each in ratios.items()} == {
        "fp32": ("s4ext fp32", "a fp32", 2),
        "any": ("s4ext int8", "a bf16", 2),
        "pytorch": ("s4ext int8", "pytorch fp32", 1.25),
    }
    # At 100 images bf16's set-up leaves it 5 a second, so fp32 is the faster.
    assert ratios["any"].ratio_with_setup == pytest.approx({100: 10, 1000: 3.8})


def test_the_clock_waits_for_spinning_threads(monkeypatch):
    spent, pauses = iter([0, 1, 1, 2, 2, 2]), []
    clock = SimpleNamespace(process_time=lambda: next(spent), sleep=pauses.append)
    monkeypatch.setattr(timing, "time", clock)
    timing.seconds_alone(lambda: pauses.append("work"), CPU.device)
    assert pauses.index("work") == 3
    spent = iter(range(1000))
    with pytest.warns(s4ext.S4Warning, match="spinning"):
        timing.seconds_alone(list, CPU.device)


@needs_openvino
def test_the_command_races_every_engine_in_every_type(capsys):
    status, out, _ = run_command(capsys, "peers", "--json", "--rounds", "2")
    report = json.loads(out)
    assert (status, report["failures"]) == (0, [])
    assert not [trial for trial in report["trials"] if trial["failure"]]
    assert {"s4ext", "onnxruntime", "openvino", "pytorch"} == set(report["versions"])
    assert [row["name"] for row in report["rows"]] == ["small-one", "small-random"]
    for row in report["rows"]:
        sides = {(each["engine"], each["dtype"]) for each in row["results"]}
        assert sides >= {(e, t) for e in ("onnxruntime", "openvino") for t in ("fp32", "int8")}
        assert sum(engine == "pytorch" for engine, _ in sides) == 1
        assert {each["against"] for each in row["ratios"]} >= {"fp32", "int8", "any", "pytorch"}
        assert all(len(each["ratios"]) == 2 for each in row["ratios"])


def without(monkeypatch, *names):
    monkeypatch.setattr(packages, "find_spec", lambda name: name not in names)


def test_a_missing_engine_is_named_and_the_rest_are_raced(monkeypatch, capsys):
    without(monkeypatch, "openvino")
    status, out, _ = run_command(capsys, "peers", "small-one", "--dtype", "fp32", "--rounds", "1")
    assert status == 0 and "pip install onnx openvino" in out
    assert "onnxruntime fp32: batch" in out and "small-random" not in out
    assert run_command(capsys, "peers", "--engines", "pytorch,openvino")[0] == 2
    without(monkeypatch, "openvino", "onnxruntime")
    status, _, err = run_command(capsys, "peers")
    assert status == 2 and "pip install onnx onnxruntime" in err


def test_what_was_asked_for_and_cannot_run_is_named(capsys):
    asked = ["--engines", "onnxruntime,pytorch", "--dtype", "fp16,int8", "--rounds", "1", "--json"]
    status, out, _ = run_command(capsys, "peers", "small-one", *asked)
    assert (status, set(json.loads(out)["missing"])) == (0, {"pytorch", "s4ext fp16"})


@pytest.mark.parametrize("method", ["version", "load", "a later load", "a later call"])
def test_an_engine_that_fails_is_reported_and_the_rest_are_raced(monkeypatch, capsys, method):
    class Failing(PyTorch):
        name = "failing"

        def load(self, subnet, dtype, settings):
            run = super().load(subnet, dtype, settings)
            if subnet == TOY.space.center:
                return run
            if method == "a later load":
                raise RuntimeError("out of luck")
            calls = iter([run, mock.Mock(side_effect=RuntimeError("out of luck"))])
            return lambda batches: next(calls)(batches)

    if hasattr(Failing, method):
        setattr(Failing, method, mock.Mock(side_effect=RuntimeError("out of luck")))
    monkeypatch.setattr(suite, "ENGINES", {"failing": Failing, "pytorch": PyTorch})
    status, out, err = run_command(capsys, "peers", "small-random", "--dtype", "fp32")
    assert status == 1 and "failing failed" in err
    assert "FAILED: failing" in out and "out of luck" in out and "pytorch fp32" in out


def test_our_own_wrong_logits_end_the_race(monkeypatch, capsys):
    mlp = Kernels.mlp
    monkeypatch.setattr(Kernels, "mlp", lambda *a, **k: [1.01 * out for out in mlp(*a, **k)])
    status, out, err = run_command(capsys, "peers", "--engines", "pytorch", "--dtype", "fp32")
    assert (status, out) == (2, "") and "s4ext was not timed in fp32" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["peers", "--engines", "openvin"], "did you mean openvino"),
        (["peers", "--engines", "tensorrt"], "raced on cuda"),
        (["peers", "--dtype", "fp32,int4"], "'int4'"),
        (["peers", "--dtype", "fp16"], "float16"),
        (["peers", "--dtype", "bf16", "--engines", "onnxruntime"], "nothing to race"),
        (["peers", "--backend", "cublas"], "'cublas'"),
        (["peers", "families"], "small-one"),
        (["--engines", "openvino"], "bench peers"),
    ],
)
def test_a_mistake_is_named(capsys, arguments, message):
    status, out, err = run_command(capsys, *arguments)
    assert (status, out) == (2, "")
    assert message in err


@needs_openvino
def test_openvino_takes_its_stub_in_place_of_telemetry():
    code = (
        "from s4ext.bench.peers.packages import open_vino; "
        "assert 'stub' in open_vino().tools.ovc.telemetry_utils.tm.__name__"
    )
    # So that nothing is sent even if this fails.
    environment = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


class ContextOnTheHost:
    """TensorRT's execution context, played by ONNX Runtime."""

    def __init__(self, graph):
        self._session, self._addresses = open_session(graph), {}
        self.set_tensor_address = self._addresses.__setitem__

    def _array(self, declared):
        memory = (c_float * np.prod(declared.shape)).from_address(self._addresses[declared.name])
        return np.ctypeslib.as_array(memory).reshape(declared.shape)

    def execute_async_v3(self, stream):
        (images,), (logits,) = self._session.get_inputs(), self._session.get_outputs()
        self._array(logits)[:] = self._session.run(None, {images.name: self._array(images)})[0]
        return True


@pytest.mark.parametrize(("dtype", "most"), [("fp16", 5e-3), ("int8", 0.05)])
def test_tensorrt_gets_a_graph_and_the_addresses_of_each_batch(monkeypatch, task, dtype, most):
    tensorrt = mock.MagicMock()
    parser, engine = tensorrt.OnnxParser(), tensorrt.Runtime().deserialize_cuda_engine()
    engine.create_execution_context = lambda: ContextOnTheHost(*parser.parse.call_args.args)
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    peer = TensorRt(task.supernet, task.images)
    run = peer.load(UNEVEN, dtype, {"batch": 2})
    assert error_of(task, torch.cat(run(task.images.split(2)))) < most
    parser.parse.return_value, parser.get_error.return_value = False, "no such operator"
    with pytest.raises(s4ext.BackendError, match="no such operator"):
        peer.load(UNEVEN, dtype, {"batch": 2})


@needs_gpu
@pytest.mark.parametrize("name", ["onnxruntime", "tensorrt"])
def test_an_engine_agrees_on_a_gpu(name):
    gpu = torch.device("cuda", 0)
    if reason := suite.ENGINES[name].why_missing(gpu):
        pytest.skip(reason)
    on_gpu = Task(TOY, gpu)
    engine = suite.ENGINES[name](on_gpu.supernet, on_gpu.calibration)
    for dtype in engine.types():
        assert tuning.best_settings(on_gpu, engine, dtype)[0]

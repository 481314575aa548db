import pickle

import pytest
import torch

import s4ext
from s4ext.evaluation import checks
from s4ext.ops import library
from s4ext.ops.kernels import Kernels
from tests.networks import random_images, small_supernet
from tests.targets import needs_gpu


def logits(evaluator):
    supernet = evaluator.supernet
    return evaluator.logits(supernet.space.sample(5, seed=0), random_images(supernet.family, 2))


def break_mlp(monkeypatch):
    mlp = Kernels.mlp
    monkeypatch.setattr(Kernels, "mlp", lambda *a, **k: [1.1 * out for out in mlp(*a, **k)])


def test_a_cpu_defaults_to_the_kernels_and_reads_no_clock():
    evaluator = s4ext.Evaluator(small_supernet())
    assert (evaluator.backend_name, evaluator.choices) == ("native-cpu", None)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_evaluator_pickles_even_while_frozen(backend):
    evaluator = s4ext.Evaluator(small_supernet(), backend=backend, batch_size=1)
    with evaluator.frozen():
        expected, twin = logits(evaluator), pickle.loads(pickle.dumps(evaluator))
    assert torch.equal(logits(twin), expected)
    twin.supernet.head.bias.data += 1
    torch.testing.assert_close(logits(twin), expected + 1, atol=0.05, rtol=0)


def test_native_raises_where_auto_warns():
    with pytest.raises(s4ext.BackendError, match="float16"):
        s4ext.Evaluator(small_supernet(), torch.float16, "native")
    with pytest.warns(s4ext.S4Warning, match="float16"):
        assert s4ext.Evaluator(small_supernet(), torch.float16).backend_name == "torch-cpu"


@needs_gpu
def test_fp32_on_a_gpu_goes_to_pytorch():
    assert s4ext.Evaluator(small_supernet().cuda(), torch.float32).backend_name == "torch-cuda"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cuda"}, "'cuda'"),
        ({"dtype": torch.int16}, "int16"),
        ({"dtype": "int4"}, "int4"),
        ({"dtype": "int8", "backend": "torch"}, "only the native kernels compute in int8"),
        ({"dtype": "int8", "backend": "triton"}, "only the native kernels compute in int8"),
        ({"batch_size": 0}, "batch_size"),
        ({"choices": {"mlp 10x24 hidden=24": "fast"}}, "fast"),
        ({"backend": "triton"}, "Triton"),
        ({"choices": ["torch"]}, "torch"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.Evaluator(small_supernet(), **options)


def test_the_hardware_check_covers_every_path_and_finds_a_wrong_kernel(monkeypatch):
    results = checks.check_kernels()
    assert all(check.passed for check in results)
    assert {f"cpu {name}" for name in library.instruction_sets()} <= {c.target for c in results}
    break_mlp(monkeypatch)
    failed = {check.operator for check in checks.check_kernels() if not check.passed}
    assert failed == {"mlp", "gated mlp", "int8 mlp"}

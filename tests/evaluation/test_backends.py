import pytest
import torch

import s4ext
from s4ext.evaluation import calibration, checks
from s4ext.ops import library
from s4ext.ops.kernels import Kernels
from tests.networks import random_images, small_supernet
from tests.targets import needs_gpu

ALL_NATIVE = dict.fromkeys(["stem", "attention", "mlp", "head"], "native")


def logits(evaluator):
    supernet = evaluator.supernet
    return evaluator.logits(supernet.space.sample(5, seed=0), random_images(supernet.family, 2))


def fake_timings(monkeypatch, **torch_over_native):
    def fastest_runs(works, *_):
        kind = calibration.kind_of(works[0].func.__self__)
        return [1.0, torch_over_native.get(kind, 2.0)]

    monkeypatch.setattr(calibration, "fastest_runs", fastest_runs)


def break_mlp(monkeypatch):
    mlp = Kernels.mlp
    monkeypatch.setattr(Kernels, "mlp", lambda *a, **k: [1.1 * out for out in mlp(*a, **k)])


def test_auto_keeps_the_kernels_unless_pytorch_clearly_wins(monkeypatch):
    fake_timings(monkeypatch, attention=0.97)
    evaluator = s4ext.Evaluator(small_supernet())
    assert evaluator.choices is None
    native = logits(s4ext.Evaluator(evaluator.supernet, backend="native"))
    assert torch.equal(logits(evaluator), native)
    assert (evaluator.choices, evaluator.backend_name) == (ALL_NATIVE, "native-cpu")


def test_auto_records_its_choice_and_can_repeat_it(monkeypatch):
    fake_timings(monkeypatch, mlp=0.5)
    first = s4ext.Evaluator(small_supernet())
    mixed = logits(first)
    assert (first.choices, first.backend_name) == (ALL_NATIVE | {"mlp": "torch"}, "mixed-cpu")
    fake_timings(monkeypatch, attention=0.5)
    break_mlp(monkeypatch)
    assert torch.equal(logits(s4ext.Evaluator(first.supernet, choices=first.choices)), mixed)


def test_auto_warns_of_a_wrong_kernel_and_avoids_it(monkeypatch):
    fake_timings(monkeypatch)
    break_mlp(monkeypatch)
    evaluator = s4ext.Evaluator(small_supernet(), torch.float32)
    with pytest.warns(s4ext.S4Warning, match="native mlp kernels failed"):
        result = logits(evaluator)
    expected = logits(s4ext.Evaluator(evaluator.supernet, torch.float32, "torch"))
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)


def test_auto_checks_the_kernels_that_a_whole_batch_takes(monkeypatch):
    fake_timings(monkeypatch)
    mlp = Kernels.mlp
    monkeypatch.setattr(
        Kernels, "mlp", lambda *a, **k: [out + (len(out) > 8) for out in mlp(*a, **k)]
    )
    with pytest.warns(s4ext.S4Warning, match="native mlp kernels failed"):
        logits(s4ext.Evaluator(small_supernet(), torch.float32))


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
        ({"dtype": torch.int8}, "int8"),
        ({"batch_size": 0}, "batch_size"),
        ({"choices": ALL_NATIVE | {"mlp": "fast"}}, "fast"),
        ({"choices": ALL_NATIVE | {"atention": "torch"}}, "atention"),
        ({"choices": {"mlp": "torch"}}, "each of attention, head, mlp, stem"),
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
    assert {check.operator for check in checks.check_kernels() if not check.passed} == {"mlp"}

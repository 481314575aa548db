"""A device that runs out of memory, played by operators that refuse large batches."""

# ruff: noqa: F811

import warnings
import weakref

import numpy as np
import pytest
import torch

import s4ext
from s4ext.data.source import TensorSource
from s4ext.evaluation.retry import is_out_of_memory
from s4ext.ops.kernels import Kernels
from tests.families.ladders import backbone, labelled_pixels, small_ladder  # noqa: F401
from tests.networks import small_supernet
from tests.targets import needs_gpu

SUPERNET = small_supernet()
SUBNETS = SUPERNET.space.sample(6, seed=0)
DATA = labelled_pixels(40)
CALLS = {
    "logits": lambda evaluator: evaluator.logits(SUBNETS, DATA[0]).numpy(),
    "accuracy": lambda evaluator: evaluator.accuracy(SUBNETS, DATA, top_k=3),
    "loss": lambda evaluator: evaluator.loss(SUBNETS, DATA).round(9),
    "correct": lambda evaluator: evaluator.correct(SUBNETS, DATA, range(39, 5, -1)),
    "scorer": lambda evaluator: evaluator.scorer(DATA)(SUBNETS),
}


class Crowded:
    """After `grace` batches, the kernels fail on more than `room` images."""

    def __init__(self, monkeypatch, room, grace=0, error=torch.OutOfMemoryError):
        self.room, self.failed, self.passed, self.left_over = room, [], [], []
        run_program = Kernels.run_program

        def crowded(kernels, routines, calls, tensors, *lanes):
            assert all(tensor() is None for tensor in self.left_over)
            images = len(next(each for each in tensors if each.dim() == 4))
            if images > self.room and len(self.passed) >= grace:
                self.failed.append(images)
                self.left_over.append(weakref.ref(tensors[0]))
                raise error("no room")
            self.passed.append(images)
            return run_program(kernels, routines, calls, tensors, *lanes)

        monkeypatch.setattr(Kernels, "run_program", crowded)


def native(supernet=SUPERNET, **options):
    return s4ext.Evaluator(supernet, torch.float32, "native", **options)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("batches_before", [0, 1])
def test_results_are_those_of_an_undisturbed_call(monkeypatch, call, batches_before):
    expected = call(native(batch_size=20))
    device = Crowded(monkeypatch, room=3, grace=batches_before)
    with pytest.warns(s4ext.S4Warning, match="ran out of memory while scoring"):
        np.testing.assert_array_equal(call(native(batch_size=20)), expected)
    assert len(device.failed) == 3


def test_later_calls_keep_the_smaller_batch_and_the_warning_comes_once(monkeypatch):
    device, evaluator = Crowded(monkeypatch, room=12), native(batch_size=40)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        evaluator.accuracy(SUBNETS, DATA)
        evaluator.loss(SUBNETS, DATA)
        assert (device.failed, set(device.passed)) == ([40, 20], {10})
        device.room = 5
        evaluator.accuracy(SUBNETS, DATA)
    assert device.failed == [40, 20, 10] and len(caught) == 1


def test_no_room_for_one_image_is_an_error_that_leaves_the_evaluator_as_it_was(monkeypatch):
    device, evaluator = Crowded(monkeypatch, room=0), native(batch_size=40)
    with pytest.warns(s4ext.S4Warning), pytest.raises(s4ext.S4Error, match="even one image"):
        evaluator.accuracy(SUBNETS, DATA)
    assert device.failed == [40, 20, 10, 5, 2, 1]
    device.room, device.left_over = 40, []
    evaluator.accuracy(SUBNETS, DATA)
    assert set(device.passed) == {40}


def test_other_failures_are_not_retried(monkeypatch):
    device = Crowded(monkeypatch, room=0, error=RuntimeError)
    with pytest.raises(RuntimeError, match="no room"):
        native().accuracy(SUBNETS, DATA)
    assert len(device.failed) == 1


def test_images_that_do_not_fit_on_the_device_are_streamed(monkeypatch):
    to = torch.Tensor.to

    def crowded(tensor, *arguments):
        if tensor.dim() == 4 and len(tensor) > 8:
            raise torch.OutOfMemoryError
        return to(tensor, *arguments)

    monkeypatch.setattr(torch.Tensor, "to", crowded)
    source = TensorSource(*DATA).resident("meta", float("inf"))
    images, labels = source.read(slice(8))
    assert (len(source), len(images)) == (40, 8) and images.is_meta and labels.is_meta


def test_features_that_do_not_fit_on_the_device_go_to_disk(backbone, monkeypatch):
    supernet = small_ladder(backbone)
    subnets, empty, refused = supernet.space.sample(6, seed=0), torch.empty, []
    expected = native(supernet).correct(subnets, DATA)

    def crowded(*shape, **options):
        if shape == ((40, *supernet.front_end.shape),):
            refused.append(shape)
            raise torch.OutOfMemoryError
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", crowded)
    scorer = native(supernet, batch_size=8).scorer(DATA)
    np.testing.assert_array_equal(scorer.correct(subnets, range(40)), expected)
    assert len(refused) == 1


def test_real_failures_to_allocate_are_known_inside_our_operators_and_outside():
    # 2^48 elements, which no address space holds, in a view of 2^24.
    vast = torch.zeros(1 << 24).expand(1 << 24, -1)
    for allocate in (vast.clone, lambda: torch.ops.s4ext.pack(vast)):
        with pytest.raises(RuntimeError) as failure:
            allocate()
        assert is_out_of_memory(failure.value)
    # A GPU's allocator has other words, and an older torch passes none on.
    assert is_out_of_memory(RuntimeError(str(failure.value).replace("DefaultCPUAllocator", "")))


@needs_gpu
def test_a_gpu_that_is_nearly_full():
    supernet = small_supernet(image_size=64).cuda()
    pixels, labels = labelled_pixels(8192)
    options = {"batch_size": 8192, "memory_limit": 1 << 40}
    scorer = s4ext.Evaluator(supernet, torch.bfloat16, "native", **options).scorer((pixels, labels))
    expected = scorer(SUBNETS)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (128 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.warns(s4ext.S4Warning, match="ran out of memory"):
            np.testing.assert_array_equal(scorer(SUBNETS), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

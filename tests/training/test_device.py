"""What training does on a GPU, and what a CPU can show of that."""

# ruff: noqa: F811

from contextlib import suppress

import pytest
import torch
from torch.overrides import TorchFunctionMode

import s4ext
from s4ext.seeding import seeded
from s4ext.training import batches
from s4ext.training.augment import Augmentation
from s4ext.training.determinism import deterministic
from s4ext.training.recipe import make_recipe
from s4ext.training.trainer import training
from tests.families.test_every_family import space  # noqa: F401
from tests.targets import needs_gpu
from tests.training.test_train import coloured, supernet, weights


def augmented(device, images, labels, **settings):
    augment = Augmentation(make_recipe("deit", settings), supernet(), torch.device(device))
    with seeded(0):
        return augment(images.to(device), labels.to(device))


def global_settings():
    fills = torch.utils.deterministic.fill_uninitialized_memory
    return torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark, fills


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_augmentation_reads_nothing_back_from_the_device(dtype):
    """Tensors on the meta device have no values to read."""
    images, labels = coloured(300)
    inputs, targets = augmented("meta", images.to(dtype), labels, shift=0.2)
    assert (inputs.shape, targets.shape) == (images.shape, (300, 3)) and inputs.is_meta


def test_a_larger_batch_takes_no_more_operators():
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, _, arguments=(), keywords=None):
            self.calls += 1
            return function(*arguments, **keywords or {})

    def calls(count):
        data = coloured(count)
        with Counting() as counting:
            augmented("cpu", *data)
        return counting.calls

    calls(1)
    assert calls(400) == calls(1200)


@pytest.mark.parametrize("mode", [0, 1])
def test_deterministic_settings_are_put_back_even_after_an_error(mode, monkeypatch, request):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    request.addfinalizer(lambda: torch.set_deterministic_debug_mode(0))
    torch.set_deterministic_debug_mode(mode)
    with suppress(KeyError), deterministic(torch.device("cuda")):
        inside = global_settings()
        raise KeyError
    assert inside == (2, False, False) and global_settings() == (mode, True, True)


@needs_gpu
@pytest.mark.parametrize("settings", [{}, {"recipe": "deit", "lr": 0.01, "rand_augment": 1}])
def test_training_on_a_gpu_lowers_the_loss(settings):
    curve = s4ext.train(supernet().cuda(), coloured(128), epochs=6, batch_size=32, **settings)
    assert curve[-1].loss < curve[0].loss


@needs_gpu
def test_a_gpu_augments_as_the_cpu_does():
    """Without the two that draw on the device. A rounding may tip a pixel over a threshold."""
    data = coloured(300)
    here, there = (augmented(name, *data, flip=False, erasing=0) for name in ("cpu", "cuda"))
    assert ((here[0] - there[0].cpu()).abs() > 0.02).float().mean() < 0.01
    torch.testing.assert_close(there[1].cpu(), here[1])


@needs_gpu
def test_both_passes_are_deterministic_and_the_callers_code_is_left_alone():
    network, before, inside, outside = supernet().cuda(), global_settings(), [], []
    network.register_forward_pre_hook(lambda *_: inside.append(global_settings()))
    network.head.bias.register_hook(lambda _: inside.append(global_settings()))
    s4ext.train(
        network, coloured(8), epochs=1, on_step=lambda *_: outside.append(global_settings())
    )
    assert inside == [(2, False, False)] * 2 and outside == [before] == [global_settings()]


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_seed_repeats_on_a_gpu_and_so_does_a_resumed_training(space, precision):
    family = space.family
    shape = (16, family.in_chans, family.image_size, family.image_size)
    data = torch.randint(256, shape, dtype=torch.uint8), torch.arange(16) % 7
    recipe = make_recipe("deit", {"epochs": 2, "precision": precision})

    def after(epochs, state=None):
        with seeded(0):
            network = s4ext.Supernet(space).cuda()
        with training(network, data, recipe, 0) as trainer:
            if state:
                trainer.restore(state)
            for epoch in epochs:
                trainer.run_epoch(epoch, None)
            return trainer.state()

    torch.testing.assert_close(after([1], after([0])), after([0, 1]), atol=0, rtol=0)


@needs_gpu
def test_images_that_stream_train_as_those_that_stay(monkeypatch):
    def on_gpu():
        network = supernet().cuda()
        s4ext.train(network, coloured(24), recipe="deit", epochs=2, batch_size=8)
        return weights(network)

    resident, streams, read_ahead = on_gpu(), [], batches._read_ahead
    monkeypatch.setattr(batches, "_RESIDENT_SHARE", 0)
    monkeypatch.setattr(batches, "_read_ahead", lambda *a: streams.append(a) or read_ahead(*a))
    assert torch.equal(on_gpu(), resident) and len(streams) == 2

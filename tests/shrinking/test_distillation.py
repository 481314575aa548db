import pytest
import torch
from safetensors.torch import load, save

import s4ext
from s4ext.shrinking.distillation import Distillation, default_epochs
from tests.refitting.models import cut, divergence, is_same, original, refitted, source, state

ODD = {"embed_dim": 18, "num_heads": [1, 0, 3], "mlp_channels": [0, 13, 1]}


def distillation(kind, sizes, images, epochs, **options):
    supernet, _ = refitted(kind)
    student = supernet.extract(cut(supernet, **sizes))
    return student, Distillation(student, supernet, source(student, images, 1), epochs, **options)


@pytest.mark.parametrize(
    ("kind", "sizes", "dtype"),
    [
        ("plain", ODD, torch.float32),
        ("backbone", ODD, torch.bfloat16),
        ("siglip", {}, torch.float32),
        ("mae", {}, torch.float32),
        ("swin", {}, torch.float32),
    ],
)
def test_it_lowers_the_divergence_on_fresh_images(kind, sizes, dtype):
    student, run = distillation(kind, sizes, 128, epochs=6, dtype=dtype)
    before = divergence(student, reference := original(kind))
    for _ in range(6):
        run.run_epoch()
    assert run.epoch == 6
    assert divergence(student, reference) < 0.97 * before


def test_a_student_with_no_branch_lowers_its_loss():
    _, run = distillation("plain", {"num_heads": 0, "mlp_channels": 0}, 128, epochs=6)
    losses = [run.run_epoch() for _ in range(6)]
    assert losses[-1] < losses[0]


def test_the_original_has_nothing_to_learn():
    supernet, _ = refitted()
    student = supernet.extract(supernet.space.largest)
    assert Distillation(student, supernet, source(student, 8), 1).run_epoch() < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_resumes_to_the_same_bits_and_leaves_the_supernet_alone(dtype):
    before = state(refitted()[0])
    (whole, run), (resumed, later), (_, reseeded) = (
        distillation("plain", ODD, 70, epochs=2, seed=seed, dtype=dtype) for seed in (3, 3, 4)
    )
    first = run.run_epoch()
    later.load_state_dict(load(save(run.state_dict())))
    assert later.epoch == 1 and later.run_epoch() == run.run_epoch()
    assert is_same(state(resumed), state(whole))
    assert distillation("plain", ODD, 70, epochs=2, seed=3, dtype=dtype)[1].run_epoch() == first
    assert reseeded.run_epoch() != first
    assert is_same(state(refitted()[0]), before)
    assert all(parameter.grad is None for parameter in refitted()[0].parameters())


def test_a_larger_model_gets_fewer_epochs_but_at_least_one():
    def epochs(width):
        subnet = s4ext.Subnet(embed_dim=width, depth=12, num_heads=4, mlp_channels=4 * width)
        with torch.device("meta"):
            return default_epochs(s4ext.Model(s4ext.ViT(by_channels=True), subnet), 2000)

    assert epochs(64) > epochs(512) >= epochs(8192) == 1

import pytest
import torch

from s4ext.shrinking import sequence
from s4ext.shrinking.sequence import _Fit, refitted_in_sequence
from tests.refitting.models import (
    KINDS,
    cut,
    divergence,
    is_same,
    original,
    refitted,
    source,
    state,
)

ODD = {"embed_dim": 18, "key_dim": 5, "num_heads": [1, 0, 3], "mlp_channels": [0, 13, 1]}


def in_sequence(supernet, subnet, images=128, **options):
    fitted, held_out = source(supernet, images, seed=1), source(supernet, 32, seed=2)
    return refitted_in_sequence(supernet, subnet, fitted, held_out, **{"views": images} | options)


@pytest.mark.parametrize(
    ("kind", "sizes", "dtype"),
    [
        *((kind, {}, torch.float32) for kind in KINDS),
        ("plain", ODD, torch.float32),
        ("plain", ODD, torch.bfloat16),
        ("backbone", ODD, torch.bfloat16),
        ("dinov2", ODD, torch.float32),
        ("swin", {"num_heads": [0, 1, 0, 2, 1]}, torch.bfloat16),
    ],
)
def test_it_lowers_the_divergence_on_fresh_images(kind, sizes, dtype):
    reference, (supernet, _) = original(kind), refitted(kind)
    inherited = supernet.extract(subnet := cut(supernet, **sizes))
    model = in_sequence(supernet, subnet, dtype=dtype)
    assert (model.family, model.subnet) == (inherited.family, inherited.subnet)
    assert divergence(model, reference) < 0.9 * divergence(inherited, reference)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-8), (torch.bfloat16, 1e-3)])
def test_the_largest_subnet_stays_the_original(dtype, tolerance):
    supernet, _ = refitted()
    model = in_sequence(supernet, supernet.space.largest, 16, dtype=dtype)
    assert divergence(model, original()) < tolerance


def test_a_subnet_with_no_branch_is_refitted_too():
    supernet, _ = refitted("mae")
    subnet, reference = supernet.space.smallest, original("mae")
    model = in_sequence(supernet, subnet)
    assert divergence(model, reference) < divergence(supernet.extract(subnet), reference)


def test_held_out_images_keep_two_images_from_ruining_it():
    supernet, reference = refitted()[0], original()
    inherited = supernet.extract(subnet := cut(supernet))
    model = in_sequence(supernet, subnet, images=2)
    assert divergence(model, reference) < 1.2 * divergence(inherited, reference)


def test_fits_that_harm_the_held_out_outputs_are_undone_and_end_it(monkeypatch):
    fit_writer, steps = _Fit._fit_writer, []

    def spoilt(self, index, step):
        fit_writer(self, index, step)
        if step.writer.startswith("blocks.2"):
            self.model.state_dict()[f"{step.writer}.bias"][0] += 100

    supernet = refitted("dinov2")[0]
    inherited = state(supernet.extract(subnet := cut(supernet)))
    monkeypatch.setattr(_Fit, "_fit_writer", spoilt)
    monkeypatch.setattr(sequence, "_STEPS_A_CHECK", 2)
    found = state(in_sequence(supernet, subnet, on_step=lambda *at: steps.append(at)))
    changed = {name[:8] for name, own in found.items() if not torch.equal(own, inherited[name])}
    assert changed == {"blocks.0", "blocks.1"} and steps[-1][0] < steps[-1][1]


def test_the_seed_decides_the_result_and_the_supernet_stays_as_it_was():
    supernet, steps = refitted()[0], []
    before, subnet = state(supernet), cut(supernet, **ODD)
    options = {"views": None, "on_step": lambda *at: steps.append(at)}
    first, again, other = (in_sequence(supernet, subnet, 8, seed=s, **options) for s in (3, 3, 4))
    assert is_same(state(first), state(again)) and not is_same(state(first), state(other))
    assert is_same(state(supernet), before) and steps[-1][0] == steps[-1][1]

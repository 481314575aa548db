import json

import pytest
import torch

import s4ext
from s4ext.refitting import least_images, refit_supernet
from tests.refitting.models import (
    KINDS,
    cut,
    divergence,
    is_same,
    original,
    pictures,
    refitted,
    source,
    state,
)


@pytest.mark.parametrize("kind", KINDS)
def test_the_largest_subnet_is_the_original(kind):
    model, (supernet, _) = original(kind), refitted(kind)
    images, largest = pictures(model, 3, seed=1), supernet.space.largest
    expected = model.double()(images.double()).float()
    native = s4ext.Evaluator(supernet, torch.float32, "native").logits([largest], images)[0]
    for outputs in (supernet(images, largest), native):
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_is_closer_to_the_original_than_a_plain_slice(kind):
    model, (supernet, _) = original(kind), refitted(kind)
    subnet = cut(supernet)
    sliced = s4ext.Model(model.family.choosing(subnet.to_dict()), subnet).eval()
    whole = model.state_dict()
    sliced.load_state_dict(
        {k: whole[k][tuple(map(slice, own.shape))] for k, own in sliced.state_dict().items()}
    )
    assert divergence(supernet.extract(subnet), model) < 0.5 * divergence(sliced, model)


@pytest.mark.parametrize("kind", ["plain", "backbone", "dinov2"])
def test_each_wider_subnet_is_closer_to_the_original(kind):
    model, (supernet, _) = original(kind), refitted(kind)
    space = supernet.space
    subnets = (
        space.with_choice(space.largest, "embed_dim", w) for w in space.axes["embed_dim"][::-3]
    )
    found = [divergence(supernet.extract(subnet), model) for subnet in subnets]
    assert len(found) > 2 and found == sorted(found)


@pytest.mark.parametrize("kind", ["plain", "swin"])
def test_errors_fall_from_all_to_nothing_along_each_axis(kind):
    supernet, errors = refitted(kind)
    assert json.loads(json.dumps(errors)) == errors
    assert errors.keys() == supernet.space.axes.keys() - {"embed_dim", "depth", "key_dim"}
    for axis, own in errors.items():
        assert len(own) == len(supernet.space.axes[axis])
        assert (own[0], own[-1]) == (1, 0) and own == sorted(own, reverse=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "dinov2"])
def test_units_that_repeat_others_are_cut_with_no_loss(kind, dtype):
    model = original(kind)
    tensors = model.state_dict()
    for layer, units in (("attn.qkv", 4), ("mlp.fc1", 48)):
        for name in (f"blocks.1.{layer}.weight", f"blocks.1.{layer}.bias"):
            pairs = tensors[name].view(units // 2, 2, -1)
            pairs[:, 1] = pairs[:, 0]
    supernet, _ = refit_supernet(model, source(model, 32), dtype=dtype)
    found = [
        divergence(supernet.extract(cut(supernet, num_heads=h, mlp_channels=c)), model)
        for h, c in (([4, 2, 4], [48, 24, 45]), ([4, 1, 4], [48, 12, 45]))
    ]
    assert found[0] < 1e-5 and found[1] > 100 * found[0]


def test_a_branch_that_never_varies_is_skipped_with_no_loss():
    model = original()
    tensors = model.state_dict()
    tensors["blocks.0.mlp.fc1.weight"].zero_()
    tensors["blocks.2.attn.proj.weight"].zero_()
    supernet, errors = refit_supernet(model, source(model, 16))
    subnet = cut(supernet, num_heads=[4, 4, 0], mlp_channels=[0, 48, 45])
    assert divergence(supernet.extract(subnet), model) < 1e-8
    json.dumps(errors, allow_nan=False)


@pytest.mark.parametrize("kind", ["backbone", "clip", "swin"])
def test_the_seed_decides_the_result_and_the_model_stays_as_it_was(kind):
    model, steps = original(kind), []
    before, generator = state(model), torch.get_rng_state()
    first, again, other = (
        refit_supernet(model, source(model, 4), seed=seed, on_step=lambda *at: steps.append(at))[0]
        for seed in (3, 3, 4)
    )
    assert is_same(state(first), state(again)) and not is_same(state(first), state(other))
    assert is_same(state(model), before) and torch.equal(torch.get_rng_state(), generator)
    assert steps[-1][0] == steps[-1][1]


def test_a_model_that_gives_nan_is_refused():
    model = original()
    model.state_dict()["blocks.1.mlp.fc2.bias"][0] = torch.nan
    with pytest.raises(s4ext.S4Error, match="NaN or infinity"):
        refit_supernet(model, source(model, 4))


def test_the_least_images_have_a_token_for_each_input():
    family = original().family
    model = s4ext.Model(family, s4ext.Subnet(embed_dim=8, depth=1, num_heads=1, mlp_channels=995))
    assert least_images(model) * 10 >= 995 > least_images(original()) * 10

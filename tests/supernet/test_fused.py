"""The path that training takes gives the logits and gradients of the plain one."""

import copy

import pytest
import torch
import torch.nn.functional as F

import s4ext
from s4ext.ops import library, training
from tests.families.test_every_family import SPACES
from tests.networks import CHOICES, random_images, randomise, small_supernet
from tests.reference import assert_within_tolerance


def results(supernet, subnets, dtype, *, fused, drop_path=0.0):
    """The last logits, and the gradients that `subnets` add up to."""
    own = copy.deepcopy(supernet).to(torch.promote_types(dtype, torch.float32)).train()
    images = random_images(own.family, 6)
    with torch.random.fork_rng(), torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        for subnet in subnets:
            torch.manual_seed(0)
            logits = own(images, subnet, drop_path, fused=fused)
            F.cross_entropy(logits, torch.arange(6)).backward()
    gradients = {name: each.grad for name, each in own.named_parameters() if each.grad is not None}
    return list(gradients), logits.detach(), torch.cat([g.flatten() for g in gradients.values()])


def check(supernet, dtype=torch.float32, **options):
    space = supernet.space
    subnets = [space.smallest, *space.sample(1, seed=0), space.largest]
    plain = {
        own: results(supernet, subnets, own, fused=False, **options)
        for own in (dtype, torch.float64)
    }
    names, *found = results(supernet, subnets, dtype, fused=True, **options)
    assert names == plain[dtype][0]
    for index, each in enumerate(found, 1):
        assert_within_tolerance(each, lambda own, index=index: plain[own][index], dtype)


@pytest.mark.parametrize("name", SPACES)
def test_every_family(name, tmp_path):
    check(randomise(s4ext.Supernet(SPACES[name](tmp_path))))


@pytest.mark.parametrize(
    ("options", "choices"),
    [
        ({"relative_position": True, "moving_qkv_bias": True}, {}),
        ({"gated": True, "activation": "silu", "qk_norm": True, "pre_norm": True}, {}),
        ({"pool": "cls_dist", "prefix_tokens": 2}, {}),
        ({"pool": "attention", "pool_channels": 20, "head_dim": 6}, {}),
        ({"stem_channels": [5, 18]}, {}),
        ({"merges": True}, {"merged_tokens": [0, 2]}),
        ({"refit": True, "cuts_keys": True}, {"key_dim": [5, 8]}),
    ],
    ids=lambda given: " ".join(given),
)
def test_the_options_of_a_vit(options, choices):
    check(small_supernet(CHOICES | {"depth": [1, 2]} | choices, **options))


@pytest.mark.skipif(library.instruction_set() != "avx512_bf16", reason="needs AVX-512 bf16")
@pytest.mark.parametrize("has_amx", [False, True])
@pytest.mark.parametrize("name", ["vit", "vit refit", "swin", "ladder"])
def test_under_autocast(name, has_amx, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "HAS_AMX", has_amx)
    check(randomise(s4ext.Supernet(SPACES[name](tmp_path))), torch.bfloat16)


def test_drop_path_drops_the_same_images():
    check(small_supernet(), drop_path=0.6)


def test_frozen_parameters_get_no_gradient():
    supernet = small_supernet()
    for name, parameter in supernet.named_parameters():
        parameter.requires_grad_(name.endswith(("norm1.weight", "fc2.bias")))
    check(supernet)


@pytest.mark.parametrize(("pool", "expected"), [("cls", 2), ("mean", 0)])
def test_the_last_block_computes_only_what_the_head_reads(pool, expected, monkeypatch):
    supernet, tokens = small_supernet(pool=pool), []
    fused = training.TrainingOperators._fused

    def counted(ops, kind, *arguments):
        out = fused(ops, kind, *arguments)
        tokens.extend([out.shape[1]] * (kind == "branch"))
        return out

    monkeypatch.setattr(training.TrainingOperators, "_fused", counted)
    supernet(random_images(supernet.family, 2), supernet.space.largest, fused=True)
    assert tokens == [10] * (6 - expected) + [1] * expected


def test_a_compiler_and_other_types_get_pytorchs_operators():
    supernet = small_supernet()
    model, images = supernet.extract(supernet.space.smallest), random_images(supernet.family, 2)
    program = torch.export.export(model, (images,), {"fused": True})
    assert "s4ext" not in program.graph_module.code
    torch.testing.assert_close(program.module()(images, fused=True), model(images))
    torch.testing.assert_close(model.double()(images, fused=True), model(images))

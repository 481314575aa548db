"""A ViT's image size as a dimension."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed

import s4ext
from tests.evaluation.test_logits import assert_matches_pytorch, native_evaluator
from tests.evaluation.test_program import both_walks
from tests.families.test_vit import as_timm
from tests.networks import CHOICES, VARIANTS, random_images, small_supernet
from tests.pretrained.originals import assert_largest_is, timm_vit
from tests.reference import assert_same_bits

SIZES = [4, 12, 20]


def resizing(**options):
    return small_supernet(CHOICES | {"image_size": SIZES}, image_size=20, resizes=True, **options)


def shrunk(images, size):
    return F.interpolate(images, size, mode="bicubic", antialias=True)


@pytest.mark.parametrize("size", SIZES)
def test_a_subnet_is_timms_model_at_that_size(size):
    supernet = resizing().double()
    subnet = s4ext.Subnet(24, 2, num_heads=3, mlp_ratio=1, image_size=size)
    images, model = random_images(supernet.family, 2).double(), supernet.extract(subnet)
    positions = resample_abs_pos_embed(supernet.pos_embed[..., :24], [size // 4] * 2)
    torch.testing.assert_close(model.pos_embed, positions, rtol=0, atol=1e-6)
    expected = as_timm(model.float()).double()(shrunk(images, size))
    torch.testing.assert_close(supernet(images, subnet), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("options", [{"refit": True}, {"prefix_tokens": 0, "pool": "mean"}])
def test_an_extracted_model_is_plain_and_counted(options, tmp_path):
    supernet = resizing(**options)
    supernet.save(tmp_path)
    supernet, family = s4ext.Supernet.load(tmp_path), supernet.family
    images = random_images(family, 2)
    for subnet in supernet.space.sample(6):
        supernet.extract(subnet).save(tmp_path)
        model, size = s4ext.Model.load(tmp_path), subnet.image_size
        assert model.family.image_size == model.preprocessing.image_size == size
        assert family.count_params(subnet) == sum(each.numel() for each in model.parameters())
        plain = s4ext.Subnet(**subnet.to_dict() | {"image_size": None})
        assert family.count_macs(subnet) == model.family.choosing(()).count_macs(plain)
        expected = model(shrunk(images, size))
        torch.testing.assert_close(supernet(images, subnet), expected, rtol=0, atol=1e-4)
        pixels = (128 + 20 * images).byte()
        torch.testing.assert_close(supernet(pixels, subnet), model(pixels), rtol=0, atol=1e-4)


def test_the_kernels_meet_the_tolerance(target):
    supernet = resizing()
    subnets, images = supernet.space.sample(4, seed=1), random_images(supernet.family, 2)
    assert len({subnet.image_size for subnet in subnets}) > 1
    logits = native_evaluator(target, supernet).logits(subnets, images)
    assert_matches_pytorch(logits, supernet, subnets, images, target.dtype)


@pytest.mark.parametrize("options", VARIANTS)
def test_it_runs_in_cpp_and_on_pytorch(options):
    supernet = resizing(**options)
    subnets, images = supernet.space.sample(6), random_images(supernet.family, 2)
    assert_same_bits(*both_walks(supernet, subnets, 3))
    logits = s4ext.Evaluator(supernet, torch.float32, "torch").logits(subnets, images)
    assert_matches_pytorch(logits, supernet, subnets, images, torch.float32)


def test_a_small_subnet_trains_all_positions():
    supernet = resizing()
    subnet = supernet.space.with_choice(supernet.space.largest, "image_size", 12)
    with torch.inference_mode():
        supernet(random_images(supernet.family, 1), subnet)
    supernet(random_images(supernet.family, 2), subnet).square().sum().backward()
    assert supernet.pos_embed.grad.abs().sum(-1).min() > 0


def test_an_extended_supernet_shares_its_tensors():
    plain = small_supernet(refit=True)
    extended, images = plain.extended(image_size=[8, 12]), random_images(plain.family, 2)
    own = extended.state_dict()
    assert all(own[k].data_ptr() == v.data_ptr() for k, v in plain.state_dict().items())
    assert torch.equal(extended(images, extended.space.largest), plain(images, plain.space.largest))
    with pytest.raises(s4ext.S4Error, match="use narrowed"):
        plain.extended(depth=[1])


@pytest.mark.parametrize("order", [False, True])
def test_from_pretrained_takes_a_list(order):
    original = timm_vit()
    supernet = s4ext.Supernet.from_pretrained(original, image_size=[8, 16], order=order)
    assert supernet.space.choices["image_size"] == (8, 16)
    assert_largest_is(original, supernet)


@pytest.mark.parametrize(("size", "message"), [(16, "above the 12 px"), (10, "use 8 or 12")])
def test_a_wrong_size_is_refused(size, message):
    with pytest.raises(s4ext.S4Error, match=message):
        small_supernet().space.extended(image_size=[size])

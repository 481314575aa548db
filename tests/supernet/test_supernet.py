import copy
import pickle

import pytest
import torch

import s4ext
from tests.networks import CHOICES, VARIANTS, random_images, small_supernet

SUBNET = s4ext.Subnet(embed_dim=24, depth=2, num_heads=[2, 1], mlp_ratio=[1, 3.5])


@pytest.mark.parametrize("options", VARIANTS)
def test_an_extracted_model_computes_its_subnet_with_weights_of_its_own(options):
    supernet = small_supernet(**options)
    images = random_images(supernet.family, 3)
    for subnet in [supernet.space.largest, *supernet.space.sample(5, seed=0)]:
        model = supernet.extract(subnet)
        torch.testing.assert_close(model(images), supernet(images, subnet))
        theirs = {p.untyped_storage().data_ptr() for p in supernet.parameters()}
        for parameter in model.parameters():
            assert parameter.untyped_storage().data_ptr() not in theirs
            assert parameter.untyped_storage().nbytes() == parameter.nbytes
            assert parameter.requires_grad


@pytest.mark.parametrize("options", VARIANTS)
def test_gradients_reach_the_subnets_slices_and_nothing_else(options):
    supernet = small_supernet(**options)
    images, model = random_images(supernet.family, 3), supernet.extract(SUBNET)
    supernet(images, SUBNET).square().sum().backward()
    model(images).square().sum().backward()
    own = dict(model.named_parameters())
    for name, parameter in supernet.named_parameters():
        if name in own:
            expected = torch.zeros_like(parameter)
            expected[tuple(map(slice, own[name].shape))] = own[name].grad
            assert expected.any()
            torch.testing.assert_close(parameter.grad, expected, rtol=1e-4, atol=1e-4)
        else:
            assert parameter.grad is None


def test_drop_path_acts_only_in_training():
    supernet = small_supernet()
    images = random_images(supernet.family, 1).expand(64, -1, -1, -1)
    plain = supernet(images, SUBNET)
    assert torch.equal(supernet(images, SUBNET, drop_path=0.5), plain)
    torch.manual_seed(0)
    dropped = supernet.train()(images, SUBNET, drop_path=0.5)
    # The first of four branches is never dropped, which leaves eight outcomes.
    assert 4 <= len(dropped.round(decimals=2).unique(dim=0)) <= 8


def test_uint8_images_get_the_preprocessing():
    space = small_supernet().space
    mean, std = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0.5, 0.6, 0.7])
    supernet = s4ext.Supernet(space, s4ext.Preprocessing(12, mean, std))
    pixels = torch.randint(256, (2, 3, 12, 12), dtype=torch.uint8)
    normalised = (pixels / 255 - mean[:, None, None]) / std[:, None, None]
    torch.testing.assert_close(supernet(pixels, SUBNET), supernet(normalised, SUBNET))


def test_the_central_square_leaves_out_the_sides():
    pixels = torch.zeros(1, 1, 20, 40, dtype=torch.uint8)
    pixels[..., 10:30] = 255
    resized = s4ext.Preprocessing(12, [0], [1], s4ext.Geometry("square"))(pixels)
    torch.testing.assert_close(resized, torch.ones(1, 1, 12, 12))


def test_a_warm_start_carries_the_shared_subnets_over():
    old = small_supernet()
    new = s4ext.Supernet(
        s4ext.SearchSpace(old.family, **CHOICES | {"embed_dim": [16, 24], "depth": [2, 3, 4]})
    )
    new.copy_overlap_from(old)
    images = random_images(old.family, 2)
    torch.testing.assert_close(new(images, SUBNET), old(images, SUBNET))


def test_modules_can_be_copied_and_pickled():
    supernet = small_supernet()
    images, model = random_images(supernet.family, 2), supernet.extract(SUBNET)
    assert torch.equal(copy.deepcopy(supernet)(images, SUBNET), supernet(images, SUBNET))
    assert torch.equal(pickle.loads(pickle.dumps(model))(images), model(images))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embed_dim": 64}, "embed_dim 64 is outside the supernet"),
        ({"embed_dim": 32}, "embed_dim 32 is outside the supernet"),
        ({"depth": 4, "num_heads": 1, "mlp_ratio": 1}, "depth 4 is outside"),
        ({"num_heads": [1, 9]}, "num_heads 9 is outside"),
        ({"mlp_ratio": [1, 4.5]}, "mlp_ratio 4.5 is outside"),
    ],
)
def test_a_subnet_outside_the_supernet_is_named(change, message):
    supernet, subnet = small_supernet(), s4ext.Subnet(**SUBNET.to_dict() | change)
    images = random_images(supernet.family, 1)
    for use in (
        lambda: supernet(images, subnet),
        lambda: supernet.extract(subnet),
        lambda: s4ext.Evaluator(supernet).logits([SUBNET, subnet], images),
    ):
        with pytest.raises(s4ext.S4Error, match=message):
            use()


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(2, 3, 16, 16), r"\[2, 3, 16, 16\]"),
        (torch.zeros(3, 12, 12), r"\[3, 12, 12\]"),
        (torch.zeros(2, 12, 12, 3, dtype=torch.uint8), r"\[2, 12, 12, 3\]"),
        (torch.zeros(2, 3, 0, 12, dtype=torch.uint8), r"\[2, 3, 0, 12\]"),
        (torch.zeros(2, 3, 12, 12, dtype=torch.int64), "int64"),
        ("cat.jpg", "str"),
    ],
)
def test_wrong_images_are_named(images, message):
    supernet = small_supernet()
    with pytest.raises(s4ext.S4Error, match=message):
        supernet(images, SUBNET)
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.Evaluator(supernet).logits([SUBNET], images)

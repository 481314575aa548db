"""What every registered family must do."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import s4ext
from benchmarks.memory import peak_bytes
from s4ext.evaluation.plan import StepTable
from s4ext.evaluation.weights import PreparedWeights
from s4ext.families import FAMILIES, Family
from s4ext.ops.pytorch import PYTORCH
from tests.evaluation.test_logits import assert_matches_pytorch, native_evaluator
from tests.families.backbones import tiny_backbone
from tests.networks import random_images, randomise
from tests.reference import assert_same_bits
from tests.targets import CPU, EMULATOR, GPU

REFIT = {"by_channels": True, "refit": True}
SPACES = {
    "vit": lambda _: s4ext.SearchSpace(
        s4ext.ViT(image_size=12, patch_size=4, num_classes=7, head_dim=8),
        embed_dim=[18, 24],
        depth=[1, 2],
        num_heads=[1, 2],
        mlp_ratio=[1, 1.5],
    ),
    "swin": lambda _: s4ext.SearchSpace(
        s4ext.Swin(image_size=20, num_classes=7, window_size=2),
        embed_dim=[12, 15],
        depth=[1, 2],
        mlp_ratio=[1, 1.5],
    ),
    "vit refit": lambda _: s4ext.SearchSpace(
        s4ext.ViT(image_size=12, patch_size=4, num_classes=7, head_dim=8, **REFIT),
        embed_dim=[18, 24],
        depth=[1, 2],
        num_heads=[0, 1, 2],
        mlp_channels=[0, 10, 36],
    ),
    "swin refit": lambda _: s4ext.SearchSpace(
        s4ext.Swin(image_size=20, num_classes=7, window_size=2, outer_depths=(2, 1, 1), **REFIT),
        embed_dim=12,
        depth=1,
        num_heads=[[1, 2], [1, 3], [0, 6], [4], [12]],
        mlp_channels=[[0, 12], [6, 18], [24], [10, 48], [96]],
    ),
    "shunted": lambda _: s4ext.SearchSpace(
        s4ext.Shunted(image_size=20, num_classes=7),
        embed_dim=[10, 12],
        depth=[1, 2],
        mlp_ratio=[1, 1.5],
    ),
    "swin by stage": lambda _: s4ext.SearchSpace(
        s4ext.Swin(image_size=20, num_classes=7, by_stage=True, head_dim=8),
        embed_dim=[10, 12],
        depth=[[2], [1, 2], [1], [1]],
        num_heads=[1, 2],
        mlp_ratio=1.5,
        window_size=[2, 4],
    ),
    "shunted by stage": lambda _: s4ext.SearchSpace(
        s4ext.Shunted(image_size=12, num_classes=7, by_stage=True, head_dim=8),
        embed_dim=[10, 12],
        depth=[[1], [1, 2], [1], [1]],
        num_heads=[2, 4],
        mlp_ratio=1.5,
    ),
    "ladder": lambda folder: s4ext.SearchSpace(
        s4ext.LadderDecoder(backbone=tiny_backbone(folder), num_classes=7, head_dim=8),
        embed_dim=[16, 24],
        depth=[1, 2],
        mlp_ratio=[1, 1.5],
    ),
}


@pytest.fixture(scope="module", params=sorted(FAMILIES))
def space(request, tmp_path_factory):
    return SPACES[request.param](tmp_path_factory.mktemp(request.param))


@pytest.fixture
def supernet(space):
    return randomise(s4ext.Supernet(space)).eval()


also_refitted = pytest.mark.parametrize("space", sorted(SPACES), indirect=True)
BY_STAGE = [name for name in SPACES if name.endswith("by stage")]
all_but_by_stage = pytest.mark.parametrize("space", sorted(SPACES.keys() - BY_STAGE), indirect=True)


def test_a_family_is_a_value(space):
    family = space.family
    for twin in (pickle.loads(pickle.dumps(family)), Family.from_dict(family.to_dict())):
        assert (twin, hash(twin)) == (family, hash(family))


@also_refitted
def test_an_extracted_model_has_the_counted_size_and_the_same_logits(space, supernet):
    subnets, images = space.sample(6, seed=0), random_images(space.family, 2)
    for subnet, params in zip(subnets, space.family.count_params(subnets), strict=True):
        model = supernet.extract(subnet)
        assert sum(parameter.numel() for parameter in model.parameters()) == params
        torch.testing.assert_close(model(images), supernet(images, subnet))


def test_budgets_agree_with_brute_force(space):
    """The subnets of one depth are equally likely."""
    subnets = space.all_subnets()
    params = np.array([sum(step.params for step in space.family.steps(s)) for s in subnets])
    depths = np.array([subnet.depth for subnet in subnets])
    budget = s4ext.Budget(params=int(np.median(params)))
    fits = params <= budget.params
    shares = [fits[depths == depth].mean() for depth in space.choices["depth"]]
    assert space.share_within(budget) == pytest.approx(np.mean(shares), abs=1e-12)
    assert len(space.all_subnets(budget)) == fits.sum()
    assert (space.family.count_params(space.sample(50, budget=budget)) <= budget.params).all()


def test_neighbours_are_the_shifts_that_can_be_built_and_fit(space):
    budget = s4ext.Budget(params=int(space.family.count_params(space.largest)))
    expected = set()
    for direction in itertools.product((-1, 0, 1), repeat=len(space.dimensions)):
        try:
            centre = space.shifted(direction).center
        except s4ext.S4Error:
            continue
        if any(direction) and space.family.count_params(centre) <= budget.params:
            expected.add(direction)
    assert set(space.neighbors(budget)) == expected != set()


@also_refitted
def test_saved_networks_give_the_same_bits(space, supernet, tmp_path):
    subnet, images = space.sample(1, seed=3)[0], random_images(space.family, 2)
    model = supernet.extract(subnet)
    supernet.save(tmp_path)
    model.save(tmp_path)
    assert_same_bits(s4ext.Supernet.load(tmp_path)(images, subnet), supernet(images, subnet))
    assert_same_bits(s4ext.Model.load(tmp_path)(images), model(images))


def test_gradients_reach_a_subnets_slices_and_nothing_else(space, supernet):
    supernet(random_images(space.family, 4), space.smallest).square().sum().backward()
    used = supernet.extract(space.smallest).state_dict()
    for name, parameter in supernet.named_parameters():
        if name in used:
            inside = parameter.grad[tuple(map(slice, used[name].shape))]
            assert inside.count_nonzero() == parameter.grad.count_nonzero(), name
        else:
            assert parameter.grad is None, name


def test_training_fits_a_few_images(space):
    torch.manual_seed(0)
    supernet, data = s4ext.Supernet(space), (random_images(space.family, 7), torch.arange(7))
    s4ext.train(supernet, data, epochs=40, lr=5e-3, flip=False, drop_path=0.05)
    assert s4ext.Evaluator(supernet, backend="native").accuracy([space.center], data)[0] > 0.5


@all_but_by_stage
def test_native_logits_meet_the_tolerance(target, space, supernet):
    subnets, images = space.sample(4, seed=0), random_images(space.family, 3)
    logits = native_evaluator(target, supernet).logits(subnets, images)
    assert_matches_pytorch(logits, supernet, subnets, images, target.dtype)


@all_but_by_stage
def test_sharing_and_batching_change_no_bit(target, space, supernet):
    subnets, images = space.sample(8, seed=1), random_images(space.family, 3)
    together = native_evaluator(target, supernet).logits(subnets, images)
    alone = native_evaluator(target, supernet, share=False).logits(subnets, images[1:2])
    assert_same_bits(alone, together[:, 1:2])


@pytest.mark.parametrize("target", [CPU[0], EMULATOR[0], GPU[0]], indirect=True)
@pytest.mark.parametrize("space", BY_STAGE, indirect=True)
def test_by_stage_meets_the_tolerance_and_keeps_its_bits(target, space, supernet):
    """On one target of each kind, since its steps call the same kernels."""
    first, images = space.sample(1, seed=0)[0], random_images(space.family, 2)
    subnets = [space.with_choice(first, "num_heads", n) for n in space.choices["num_heads"]]
    together = native_evaluator(target, supernet).logits(subnets, images)
    assert_matches_pytorch(together, supernet, subnets, images, target.dtype)
    alone = native_evaluator(target, supernet).logits(subnets[:1], images[1:])
    assert_same_bits(alone, together[:1, 1:])


def test_work_is_shared(space, supernet):
    subnets = space.sample(30, seed=0)
    executed = sum(plan.macs for plan in StepTable(supernet, subnets).plans())
    assert executed < 0.7 * space.family.count_macs(subnets).sum()


@pytest.mark.parametrize(
    ("space", "backend"),
    [pair for pair in itertools.product(SPACES, ["torch", "auto"]) if pair[0] not in BY_STAGE]
    + [(name, "torch") for name in BY_STAGE],
    indirect=["space"],
)
def test_the_other_back_ends_meet_the_tolerance(space, supernet, backend):
    subnets, images = space.sample(8, seed=2), random_images(space.family, 3)
    logits = s4ext.Evaluator(supernet, torch.float32, backend).logits(subnets, images)
    assert_matches_pytorch(logits, supernet, subnets, images, torch.float32)


def test_weights_outside_a_subnet_do_not_reach_it(space, supernet):
    subnet, images = space.smallest, random_images(space.family, 2)
    poisoned, used = copy.deepcopy(supernet), supernet.extract(subnet).state_dict()
    for name, parameter in poisoned.named_parameters():
        parameter.data.fill_(torch.nan)
        if name in used:
            parameter.data[tuple(map(slice, used[name].shape))] = used[name]
    clean, dirty = (s4ext.Evaluator(each, backend="native") for each in (supernet, poisoned))
    assert_same_bits(dirty.logits([subnet], images), clean.logits([subnet], images))


def assert_scratch_is_a_bound(family, width, index, ops, x):
    supernet = s4ext.Supernet(s4ext.SearchSpace(family, embed_dim=width, depth=1, mlp_ratio=1))
    weights = PreparedWeights(supernet.to(x.device), ops, x.dtype)
    step = supernet.steps(supernet.space.largest)[index]
    step.run(ops, weights, x)
    peak = peak_bytes(lambda: step.run(ops, weights, x), x.device)
    assert peak <= len(x) * (step.scratch_elements + step.output_elements) * x.itemsize


@pytest.mark.parametrize(
    ("family", "embed_dim", "index", "side", "width", "dtype"),
    [
        (s4ext.Swin(image_size=56), 54, 3, 14, 54, torch.bfloat16),
        (s4ext.Swin(image_size=96, window_size=12), 12, 3, 24, 12, torch.bfloat16),
        (s4ext.Swin(image_size=16, window_size=2), 54, 3, 4, 54, torch.bfloat16),
        (s4ext.Shunted(image_size=160), 10, 2, 40, 10, torch.float32),
        (s4ext.Shunted(image_size=320), 10, -3, 10, 80, torch.float32),
    ],
)
def test_scratch_bounds_attention_that_pytorch_cannot_fuse(
    family, embed_dim, index, side, width, dtype
):
    """As on a GPU, for heads whose size is no multiple of 16 bytes."""
    with sdpa_kernel(SDPBackend.MATH):
        x = torch.zeros(4, side**2, width, dtype=dtype)
        assert_scratch_is_a_bound(family, embed_dim, index, PYTORCH, x)


@pytest.mark.parametrize("target", [EMULATOR[0], GPU[0]], indirect=True)
def test_scratch_bounds_the_aligned_copy_of_a_stems_patches(target):
    images = target.put(torch.zeros(2, 13, 16, 16))
    family = s4ext.Shunted(image_size=16, in_chans=13)
    assert_scratch_is_a_bound(family, 10, 0, target.kernels, images)

"""Whole subnets on every target: near float64 PyTorch, and the same bits in any company."""

import copy

import pytest
import torch

import s4ext
from s4ext.evaluation import plan
from tests.networks import VARIANTS, random_images, small_supernet
from tests.reference import assert_same_bits, assert_within_tolerance


def native_evaluator(target, supernet, **options):
    supernet = copy.deepcopy(supernet).to(target.device)
    if target.kind not in ("emulator", "software_bf16_dot"):
        return s4ext.Evaluator(supernet, target.dtype, "native", **options)
    # These are libraries of their own, and the emulator takes types that a CPU's would refuse.
    evaluator = s4ext.Evaluator(supernet, torch.bfloat16, "native", **options)
    evaluator._backend.dtype = target.dtype
    evaluator._backend._operators = {"native": target.kernels}
    return evaluator


def assert_matches_pytorch(logits, supernet, subnets, images, dtype):
    @torch.no_grad()
    def pytorch(compute_in):
        twin = copy.deepcopy(supernet).to(compute_in)
        return torch.stack([twin(images, subnet) for subnet in subnets])

    assert logits.dtype == torch.float32
    assert_within_tolerance(logits, pytorch, dtype)


@pytest.mark.parametrize("options", VARIANTS)
def test_logits_meet_the_tolerance(target, options):
    supernet = small_supernet(**options)
    subnets, images = supernet.space.sample(12, seed=0), random_images(supernet.family, 3)
    logits = native_evaluator(target, supernet).logits(subnets, images)
    assert_matches_pytorch(logits, supernet, subnets, images, target.dtype)


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize(("grid", "width"), [(2, 54), (2, 216), (24, 54)])
def test_odd_shapes_meet_the_tolerance(target, options, grid, width):
    """5 and 577 tokens, one image, and a hidden width of 756."""
    choices = {"embed_dim": [54, 216, 240], "depth": 2, "num_heads": [1, 2], "mlp_ratio": [3.5, 4]}
    supernet = small_supernet(
        choices, image_size=3 * grid, patch_size=3, head_dim=16, num_classes=100, **options
    )
    subnets, images = [s4ext.Subnet(width, 2, 1, 3.5)], random_images(supernet.family, 1)
    logits = native_evaluator(target, supernet).logits(subnets, images)
    assert_matches_pytorch(logits, supernet, subnets, images, target.dtype)


@pytest.mark.parametrize("options", VARIANTS)
def test_sharing_batching_and_order_change_no_bit(target, options, monkeypatch):
    supernet = small_supernet(**options)
    uniform = [s4ext.Subnet(54, depth, 2, 3.5) for depth in (1, 2, 3)]
    subnets = [*supernet.space.sample(30, seed=1), *uniform, uniform[0]]
    images = torch.randint(256, (3, 3, 12, 12), dtype=torch.uint8)
    together = native_evaluator(target, supernet).logits(subnets, images)
    alone = native_evaluator(target, supernet, share=False).logits(subnets, images[1:2])
    assert_same_bits(alone, together[:, 1:2])
    monkeypatch.setattr(plan, "_SUBNETS_PER_PLAN", 5)
    backwards = native_evaluator(target, supernet, batch_size=2).logits(subnets[:20:-1], images)
    assert_same_bits(backwards.flip(0), together[21:])


def test_weights_outside_a_subnet_do_not_reach_it(target):
    supernet = small_supernet(relative_position=True)
    subnet, images = s4ext.Subnet(24, 2, [1, 2], [3.5, 1]), random_images(supernet.family, 2)
    clean = native_evaluator(target, supernet).logits([subnet], images)
    used = supernet.extract(subnet).state_dict()
    for name, parameter in supernet.state_dict().items():
        parameter.fill_(torch.nan)
        if name in used:
            parameter[tuple(map(slice, used[name].shape))] = used[name]
    assert_same_bits(native_evaluator(target, supernet).logits([subnet], images), clean)


def test_the_number_of_threads_changes_no_bit():
    supernet = small_supernet()
    subnets, images = supernet.space.sample(8, seed=0), random_images(supernet.family, 50)
    evaluator, before = s4ext.Evaluator(supernet, backend="native"), torch.get_num_threads()
    try:
        results = []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(evaluator.logits(subnets, images))
    finally:
        torch.set_num_threads(before)
    assert_same_bits(*results)


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_other_back_ends_meet_the_tolerance(options, backend, dtype):
    supernet = small_supernet(**options)
    subnets, images = supernet.space.sample(40, seed=2), random_images(supernet.family, 4)
    logits = s4ext.Evaluator(supernet, dtype, backend).logits(subnets, images)
    assert_matches_pytorch(logits, supernet, subnets, images, dtype)

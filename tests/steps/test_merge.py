"""Whole ViTs that merge tokens: in PyTorch, on the kernels and exported."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import s4ext
from s4ext.evaluation.census import shapes_called
from s4ext.evaluation.plan import StepTable
from s4ext.evaluation.trial import Trial
from s4ext.export.program import Classifier
from s4ext.ops.kernels import Kernels
from s4ext.steps.merge import Merge
from tests import tome
from tests.evaluation.test_logits import native_evaluator
from tests.evaluation.test_program import both_walks
from tests.export.models import pixels
from tests.networks import random_images, small_supernet
from tests.reference import assert_same_bits

CHOICES = {"embed_dim": [6, 20], "depth": 3, "num_heads": [0, 1, 2, 3], "mlp_channels": [0, 5, 9]}
POOLS = {
    "cls": {},
    "refitted": {"refit": True, "pool": "mean"},
    "no prefix": {"pool": "mean", "prefix_tokens": 0, "qk_norm": True},
    "two": {"pool": "cls_mean", "prefix_tokens": 2, "fc_norm": True},
    "attention": {"pool": "attention", "prefix_tokens": 5, "pool_channels": 8},
}
# In float32, a cosine is far nearer than this to the exact one.
LEAST_GAP = 1e-4


def merging_supernet(pool="cls"):
    choices = CHOICES | {"merged_tokens": [0, 3, 20]}
    choices |= {"embed_dim": 16} if pool == "attention" else {}
    sizes = {"image_size": 10, "patch_size": 2}
    return small_supernet(choices, by_channels=True, merges=True, **sizes, **POOLS[pool])


def subnet_of(heads=(2, 0, 3), channels=(5, 9, 0), merged=(3, 3, 20)):
    blocks = {"num_heads": heads, "mlp_channels": channels, "merged_tokens": merged}
    return s4ext.Subnet(embed_dim=20, depth=3, **blocks)


@pytest.mark.parametrize("pool", POOLS)
def test_every_back_end_follows_the_paper(pool):
    supernet = merging_supernet(pool)
    subnets, images = supernet.space.sample(8, seed=0), random_images(supernet.family, 2)
    models = [supernet.extract(subnet).eval() for subnet in subnets]
    exact, gaps = zip(
        *(tome.vit(model, image) for model in models for image in images), strict=True
    )
    clear = torch.tensor(gaps) > LEAST_GAP
    assert clear.sum() >= 12
    for logits in (
        torch.stack([model(images) for model in models]),
        s4ext.Evaluator(supernet, torch.float32, "torch").logits(subnets, images),
        s4ext.Evaluator(supernet, torch.float32, "native").logits(subnets, images),
    ):
        errors = logits.flatten(0, 1) - torch.stack(exact)
        assert errors[clear].abs().max() < 1e-4
    assert_same_bits(*both_walks(supernet, subnets, 3, torch.bfloat16))


def test_logits_are_the_same_bits_in_any_company(target):
    supernet = merging_supernet()
    subnets = [subnet_of((2, heads, 3), merged=(3, n, 0)) for heads in (1, 3) for n in (0, 3, 20)]
    evaluator, images = native_evaluator(target, supernet), random_images(supernet.family, 2)
    together = evaluator.logits(subnets, images)
    assert_same_bits(evaluator.logits(subnets[1], images[1:]).flatten(), together[1, 1])


def test_prefixes_and_siblings_are_shared():
    subnets = [subnet_of((2, heads, 3), merged=(3, n, 0)) for heads in (1, 3) for n in (3, 20)]
    (plan,) = StepTable(merging_supernet(), subnets).plans()
    tasks = [plan.tasks[number] for number in plan.calls[:, 0]]
    attentions = [task for task in tasks if getattr(task.step, "keyed", False)]
    assert [task.sibling_sizes for task in attentions] == [(2,), (1, 3)]
    assert sum(isinstance(task.step, Merge) for task in tasks) == 1 + 4


def test_a_subnet_that_merges_nothing_is_a_plain_vit():
    supernet, subnet = merging_supernet(), subnet_of(merged=0)
    plain = small_supernet(CHOICES, by_channels=True, image_size=10, patch_size=2)
    twin = s4ext.Subnet(**{name: getattr(subnet, name) for name in CHOICES})
    assert supernet.steps(subnet)[2:] == plain.steps(twin)[2:]


@pytest.mark.parametrize("pool", ["no prefix", "two"])
def test_multiply_adds_are_those_that_pytorch_does(pool):
    model = merging_supernet(pool).extract(subnet_of())
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(random_images(model.family, 1))
    # The stem also multiplies the zeros that hold the learned tokens' places.
    idle = model.family.prefix_tokens * model.patch_embed.proj.weight.numel()
    assert counter.get_total_flops() // 2 - idle == model.family.count_macs(model.subnet)


def test_gradients_follow_the_paper_and_survive_drop_path():
    model = merging_supernet("no prefix").extract(subnet_of()).double()
    image = random_images(model.family, 1).double().requires_grad_()
    ours, theirs = model(image).square().sum(), tome.vit(model, image[0])[0].square().sum()
    torch.testing.assert_close(*(torch.autograd.grad(each, image) for each in (ours, theirs)))
    torch.testing.assert_close(model.train()(image, drop_path=1e-12), model(image))


def test_auto_can_check_every_call():
    supernet = merging_supernet("attention")
    subnet = s4ext.Subnet(**vars(subnet_of()) | {"embed_dim": 16})
    shapes = shapes_called(supernet, [[subnet]], torch.float32, share=True)
    sized = [shape for shape in shapes if "token_sizes" in str(shape)]
    assert {shape.operator for shape in sized} == {"attention", "merge", "attend"}
    for shape in shapes:
        error, allowed = Trial(shape, torch.device("cpu"), torch.float32).check(Kernels(), 3)
        assert error <= allowed, shape


def test_more_than_half_of_the_patches_cannot_go():
    with pytest.raises(s4ext.S4Error, match="limit is half of them, 4"):
        Merge(10, 8, 5, prefix_tokens=1, head_dim=4)


def test_exports_take_any_batch_and_break_ties_alike(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    family = s4ext.ViT(image_size=10, patch_size=2, num_classes=3, head_dim=4, merges=True)
    model = s4ext.Model(family, s4ext.Subnet(8, 2, 2, 1, merged_tokens=[5, 3])).eval()
    with torch.no_grad():
        # With no keys, all of the first block's cosines tie.
        for tensor in model.get_submodule("blocks.0.attn.qkv").parameters():
            tensor.view(2, 3, -1)[:, 1] = 0
    files, images = s4ext.export_model(model, tmp_path, resize=False), pixels(5, 3, 10, 10)
    (from_onnx,) = onnxruntime.InferenceSession(files["onnx"]).run(None, {"images": images.numpy()})
    for logits in (torch.from_numpy(from_onnx), torch.export.load(files["pt2"]).module()(images)):
        torch.testing.assert_close(logits, model(images))


def test_an_export_may_differ_on_some_images_but_not_at_one_place(tmp_path):
    classifier = Classifier(merging_supernet().extract(subnet_of()), resize=False)
    with_ties = {id(images) for images, _ in classifier.samples}
    classifier.check(tmp_path, lambda images: classifier(images) + (id(images) in with_ties))
    with pytest.raises(s4ext.S4Error, match="would be off"):
        classifier.check(tmp_path, lambda x: classifier(x) + (torch.arange(len(x)) == 2)[:, None])

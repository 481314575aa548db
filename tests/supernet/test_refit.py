"""Supernets that choose channels, skip branches and refit their layers."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import s4ext
from benchmarks.memory import peak_bytes
from s4ext.ops.pytorch import PYTORCH
from s4ext.steps.refit import Writer
from s4ext.steps.units import Refittable
from s4ext.supernet.network import LiveWeights
from tests.families.test_every_family import SPACES
from tests.networks import random_images, randomise, small_supernet
from tests.reference import assert_same_bits

CHOICES = {"embed_dim": [16, 20, 24], "depth": 2, "num_heads": [0, 1, 2, 3]}
CHOICES["mlp_channels"] = [0, 8, 24, 40]


def vit(choices=CHOICES, **options):
    return small_supernet(choices, **{"by_channels": True, "refit": True} | options)


def swin():
    return randomise(s4ext.Supernet(SPACES["swin refit"](None))).eval()


def inputs_of_steps(supernet, subnet, x):
    for step in supernet.steps(subnet):
        yield step, x
        x = step.run(PYTORCH, LiveWeights(supernet), x)


@torch.no_grad()
@pytest.mark.parametrize("build", [vit, swin, lambda: vit(gated=True, qk_norm=True)])
def test_the_hooks_describe_each_branch(build):
    supernet = build().double()
    weights, tensors = LiveWeights(supernet), supernet.state_dict()
    images = random_images(supernet.family, 2).double()
    for step, x in inputs_of_steps(supernet, supernet.space.largest, images):
        if isinstance(step, Refittable):
            inner, output = step.inner(weights, x), step.run(PYTORCH, weights, x)
            torch.testing.assert_close(x + F.linear(inner, *weights.layer(step.writer)), output)
            order = torch.arange(step.size).roll(1)
            tensors.update(step.reordered(tensors, order))
            supernet.load_state_dict(tensors)
            units = inner.unflatten(-1, (step.size, step.unit))[:, :, order]
            torch.testing.assert_close(step.inner(weights, x), units.flatten(2))
            torch.testing.assert_close(step.run(PYTORCH, weights, x), output)


@torch.no_grad()
@pytest.mark.parametrize("pool", ["cls", "mean", "cls_mean"])
def test_the_stream_can_be_permuted_through_the_hooks(pool):
    supernet = vit(pool=pool, prefix_tokens=2).double()
    subnet, tensors = supernet.space.largest, supernet.state_dict()
    images = random_images(supernet.family, 2).double()
    *_, (head, x) = inputs_of_steps(supernet, subnet, images)
    weights, expected = LiveWeights(supernet), supernet(images, subnet)
    pooled = head.normed(weights, x).flatten(1)
    torch.testing.assert_close(F.linear(pooled, *weights.layer(head.reader)), expected)
    axes = supernet.family.stream_tensors(subnet)
    for step in supernet.steps(subnet)[2:]:
        axes |= {f"{step.norm}.weight": 0, f"{step.norm}.bias": 0, f"{step.reader}.weight": -1}
        if step is not head:
            axes |= {f"{step.writer}.weight": 0, f"{step.writer}.bias": 0}
    supernet.load_state_dict(tensors | {name: tensors[name].roll(5, axes[name]) for name in axes})
    torch.testing.assert_close(supernet(images, subnet), expected)


@torch.no_grad()
@pytest.mark.parametrize("refit", [False, True])
def test_a_skipped_branch_adds_its_bias_or_its_mean_output(refit):
    supernet = vit(refit=refit)
    subnet = s4ext.Subnet(embed_dim=16, depth=2, num_heads=[0, 1], mlp_channels=8)
    tensors, model = supernet.state_dict(), supernet.extract(subnet)
    bias = tensors["blocks.0.attn.proj.bias"]
    if refit:
        bias = bias + tensors["blocks.0.attn.proj.weight"] @ tensors["blocks.0.attn.proj.mean"]
    for network in (supernet, model):
        steps = inputs_of_steps(network, subnet, random_images(supernet.family, 2))
        before, after = [x for _, x in steps][2:4]
        torch.testing.assert_close(after, before + bias[:16])
    assert [name for name in model.state_dict() if "0.attn" in name or "0.norm1" in name] == [
        "blocks.0.attn.proj.bias"
    ]
    assert not model.family.refit
    assert not list(model.buffers())


@pytest.mark.parametrize(("widths", "tolerance"), [([16, 24], 1e-12), ([16, 20], 2e-3)])
def test_a_narrowed_supernet_computes_the_same(widths, tolerance, tmp_path):
    supernet = vit(pool="cls_mean").double()
    space = s4ext.SearchSpace(
        supernet.family, embed_dim=widths, depth=2, num_heads=[[0], [1, 2]], mlp_channels=[0, 8, 24]
    )
    supernet.narrowed(space).save(tmp_path)
    narrowed, copied = s4ext.Supernet.load(tmp_path), s4ext.Supernet(space).double()
    copied.copy_overlap_from(supernet)
    assert sum(p.numel() for p in narrowed.parameters()) == space.family.count_params(space.largest)
    images = random_images(supernet.family, 2).double()
    for subnet in space.sample(8, seed=0):
        for other in (narrowed, copied):
            expected = supernet(images, subnet)
            torch.testing.assert_close(other(images, subnet), expected, rtol=0, atol=tolerance)
    with pytest.raises(s4ext.S4Error, match="outside the supernet"):
        narrowed.narrowed(supernet.space)
    with pytest.raises(s4ext.S4Error, match="num_heads 1 is outside the supernet"):
        narrowed(images, s4ext.Subnet(embed_dim=16, depth=2, num_heads=1, mlp_channels=8))


def test_gradients_pass_through_the_refit():
    supernet = vit().double()
    subnet = s4ext.Subnet(embed_dim=16, depth=2, num_heads=[0, 1], mlp_channels=8)
    images, parameters = random_images(supernet.family, 2).double(), list(supernet.parameters())
    directions = [torch.randn_like(each) for each in parameters]
    supernet(images, subnet).sum().backward()
    slope = sum((p.grad * d).sum() for p, d in zip(parameters, directions) if p.grad is not None)  # noqa: B905
    values = []
    with torch.no_grad():
        for step in (1e-6, -2e-6):
            torch._foreach_add_(parameters, directions, alpha=step)
            values.append(supernet(images, subnet).sum())
    torch.testing.assert_close((values[0] - values[1]) / 2e-6, slope, rtol=1e-6, atol=0)


def test_drop_path_keeps_or_drops_a_skipped_branchs_bias():
    supernet = vit(refit=False).train()
    subnet = s4ext.Subnet(embed_dim=16, depth=2, num_heads=0, mlp_channels=0)
    images = random_images(supernet.family, 200)
    torch.testing.assert_close(supernet(images, subnet, 1e-9), supernet(images, subnet))
    # With no attention, the logits depend only on which of the last three branches were dropped.
    assert len(supernet(images, subnet, 0.6).round(decimals=3).unique(dim=0)) > 4


@pytest.fixture
def solves(monkeypatch):
    counts, solved = Counter(), Writer._solved

    def counted(self, *arguments):
        counts[self.inputs] += 1
        return solved(self, *arguments)

    monkeypatch.setattr(Writer, "_solved", counted)
    return counts


def with_channels(counts, width=64):
    return [s4ext.Subnet(embed_dim=width, depth=1, num_heads=1, mlp_channels=n) for n in counts]


def many_sizes():
    sizes = list(range(4, 257, 4))
    return vit({"embed_dim": [32, 64], "depth": 1, "num_heads": 1, "mlp_channels": sizes})


def test_one_solve_serves_every_width_and_call_until_the_weights_may_change(solves):
    supernet = many_sizes()
    evaluator, images = s4ext.Evaluator(supernet), random_images(supernet.family, 2)
    with evaluator.frozen():
        evaluator.logits(with_channels([8, 16], 32) + with_channels([16]), images)
        evaluator.logits(with_channels([8, 24]), images)
    assert solves == {8: 1, 16: 1, 24: 1}
    evaluator.logits(with_channels([8]), images)
    assert solves == {8: 2, 16: 1, 24: 1}


def least_limit(supernet, subnets, images):
    with pytest.raises(s4ext.S4Error, match="one image need") as refusal:
        s4ext.Evaluator(supernet, torch.float32, memory_limit=1).logits(subnets, images)
    return int(str(refusal.value).split()[-1].replace(",", ""))


def test_the_least_recently_used_layer_goes_first(solves):
    supernet = many_sizes()
    images = random_images(supernet.family, 1)
    limit = least_limit(supernet, with_channels([256]), images)
    evaluator = s4ext.Evaluator(supernet, torch.float32, memory_limit=limit)
    # That has room for 256 channels and a few more: two of these sizes, and not three.
    with evaluator.frozen():
        for channels in (116, 120, 116, 124, 116, 120):
            evaluator.logits(with_channels([channels]), images)
    assert solves == {116: 1, 120: 2, 124: 1}


def test_a_call_with_more_layers_than_fit_keeps_the_limit_and_the_bits():
    sizes = list(range(2, 129, 2))
    supernet = vit({"embed_dim": 256, "depth": 4, "num_heads": 1, "mlp_channels": sizes})
    subnets = [s4ext.Subnet(embed_dim=256, depth=4, num_heads=1, mlp_channels=n) for n in sizes]
    images = random_images(supernet.family, 2)
    limit, logits = least_limit(supernet, subnets, images) + 500_000, []

    def peak(limit):
        evaluator = s4ext.Evaluator(supernet, torch.float32, memory_limit=limit)
        return peak_bytes(lambda: logits.append(evaluator.logits(subnets, images)), images.device)

    assert peak(limit) <= limit < peak(None)
    assert_same_bits(*logits)

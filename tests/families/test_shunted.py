"""Shunted against a second implementation, on channels-first maps and PyTorch's own layers."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import s4ext
from tests.networks import random_images, randomise

SHUNTED_S = s4ext.Subnet(embed_dim=64, depth=4, mlp_ratio=4)


class Reference:
    def __init__(self, model):
        self.weights, depth = model.state_dict(), model.subnet.depth
        self.depths = depth if model.family.by_stage else [2, depth, 3 * depth, 1]
        self.heads = model.subnet.num_heads or [2, 4, 8, 16]

    def pair(self, name):
        return self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")

    def linear(self, x, name):
        weight, bias = self.pair(name)
        return F.conv2d(x, weight.reshape(-1, x.shape[1], 1, 1), bias.flatten())

    def norm(self, x, name):
        return F.layer_norm(x.movedim(1, 3), x.shape[1:2], *self.pair(name)).movedim(3, 1)

    def local(self, x, name):
        weight, bias = self.pair(name)
        return F.conv2d(x, weight.reshape(-1, 1, 3, 3), bias.flatten(), 1, 1, groups=x.shape[1])

    def attend(self, q, k, v, heads):
        by_head = [each.flatten(2).unflatten(1, (heads, -1)) for each in (q, k, v)]
        scores = by_head[0].mT @ by_head[1] / math.sqrt(q.shape[1] / heads)
        return (by_head[2] @ scores.softmax(-1).mT).reshape(q.shape)

    def attention(self, x, name, heads, reduction):
        q = self.linear(x, f"{name}.q")
        if reduction == 1:
            k, v = self.linear(x, f"{name}.kv").chunk(2, 1)
            mixed = self.attend(q, k, v, heads) + self.local(v, f"{name}.local")
            return self.linear(mixed, f"{name}.proj")
        halves = []
        for branch, queries in enumerate(q.chunk(2, 1), start=1):
            size = reduction // branch
            padded = F.pad(x, (0, -x.shape[2] % size) * 2)
            shrunk = F.conv2d(padded, *self.pair(f"{name}.shrink{branch}"), size)
            shrunk = F.gelu(self.norm(shrunk, f"{name}.norm{branch}"))
            k, v = self.linear(shrunk, f"{name}.kv{branch}").chunk(2, 1)
            v = v + self.local(v, f"{name}.local{branch}")
            halves.append(self.attend(queries, k, v, heads // 2))
        return self.linear(torch.cat(halves, 1), f"{name}.proj")

    def __call__(self, x, training=False):
        for name, stride, padding in [("stem.first", 2, 3), ("stem.second", 1, 1)]:
            x = F.conv2d(x, *self.pair(name), stride, padding)
            running = (self.weights[f"{name}_norm.running_{each}"] for each in ("mean", "var"))
            x = F.batch_norm(x, *running, *self.pair(f"{name}_norm"), training).relu()
        for stage, blocks in enumerate(self.depths):
            x = F.conv2d(x, *self.pair(f"layers.{stage}.entry"), 2, min(stage, 1))
            x = self.norm(x, f"layers.{stage}.entry_norm")
            for name in (f"layers.{stage}.blocks.{block}" for block in range(blocks)):
                normed = self.norm(x, f"{name}.norm1")
                x = x + self.attention(normed, f"{name}.attn", self.heads[stage], 8 >> stage)
                hidden = self.linear(self.norm(x, f"{name}.norm2"), f"{name}.mlp.fc1")
                hidden = F.gelu(hidden + self.local(hidden, f"{name}.mlp.local"))
                x = x + self.linear(hidden, f"{name}.mlp.fc2")
            x = self.norm(x, f"layers.{stage}.norm" if stage < 3 else "norm")
        return F.linear(x.mean((2, 3)), *self.pair("head"))


def model_at(image_size):
    family = s4ext.Shunted(image_size=image_size, num_classes=7)
    space = s4ext.SearchSpace(family, embed_dim=[6, 8], depth=[1, 2], mlp_ratio=[1, 1.5])
    subnet = s4ext.Subnet(6, 1, mlp_ratio=[1, 1.5, 1.5, 1, 1.5, 1, 1])
    return randomise(s4ext.Supernet(space)).extract(subnet).eval().double()


@pytest.mark.parametrize(("classes", "exact"), [(10, 21_893_386), (1000, 22_401_256)])
def test_published_counts(classes, exact):
    assert s4ext.Shunted(num_classes=classes).count_params([SHUNTED_S]).tolist() == [exact]


def test_the_paper_formula_is_eq_9():
    a, b, d = 4, 4, [64, 128, 256, 512]
    blocks = sum(
        n * (2 * b * w**2 + 4 * w**2 + b * w + 13 * w) + 2 * w
        for n, w in zip([2, a, 3 * a, 1], d, strict=True)
    )
    entries = sum(9 * d[i - 1] * d[i] + 2 * d[i] for i in (1, 2, 3))
    family = s4ext.Shunted(num_classes=10, ratio_scale=(1, 1, 1, 1))
    expected = 1728 + 259 * d[0] + blocks + entries + 10 * (d[3] + 1)
    assert family.count_params([SHUNTED_S], formula="paper").tolist() == [expected]


# Whole reductions; maps of 7, 4, 2 and 1; of 11, 6, 3 and 2; and a single token.
@pytest.mark.parametrize("image_size", [64, 28, 45, 3])
def test_a_subnet_is_the_reference(image_size):
    model = model_at(image_size)
    images = random_images(model.family, 2).double()
    expected = Reference(model)(images)
    torch.testing.assert_close(model(images), expected, rtol=0, atol=1e-10)
    native = s4ext.Evaluator(model.float(), torch.float32, "native").logits([model.subnet], images)
    torch.testing.assert_close(native[0].double(), expected, rtol=0, atol=1e-4)


def test_only_training_uses_and_updates_the_batchs_statistics():
    model, twin = model_at(16).train(), model_at(16)
    images = random_images(model.family, 4).double()
    evaluator = s4ext.Evaluator(model, torch.float64, "torch")
    scored = evaluator.logits([model.subnet], images)[0]
    torch.testing.assert_close(scored, twin(images).float())
    torch.testing.assert_close(model(images), Reference(twin)(images, training=True))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert not torch.allclose(evaluator.logits([model.subnet], images)[0], scored)


@pytest.mark.parametrize("image_size", [64, 45])
def test_count_macs_is_what_torch_counts_in_the_reference(image_size):
    model = model_at(image_size)
    with FlopCounterMode(display=False) as counter:
        Reference(model)(random_images(model.family, 1).double())
    assert 2 * model.family.count_macs([model.subnet])[0] == counter.get_total_flops()


def test_shunted_s_by_stage_has_the_same_costs():
    staged = s4ext.Subnet(64, [2, 4, 12, 1], [2, 4, 8, 16], 4)
    family, plain = s4ext.Shunted(by_stage=True), s4ext.Shunted()
    assert family.count_params(staged) == plain.count_params(SHUNTED_S)
    assert family.count_macs(staged) == plain.count_macs(SHUNTED_S)


def test_a_subnet_by_stage_is_the_reference_and_its_heads_keep_their_scale():
    family = s4ext.Shunted(image_size=45, num_classes=7, by_stage=True, head_dim=5)
    choices = {"embed_dim": [5, 6], "depth": [1, 2], "num_heads": [2, 4, 6], "mlp_ratio": [1, 2]}
    supernet = randomise(s4ext.Supernet(s4ext.SearchSpace(family, **choices))).eval().double()
    subnet = s4ext.Subnet(5, [1, 2, 1, 2], [4, 2, 6, 2], [2, 1, 1, 2])
    model, images = supernet.extract(subnet), random_images(family, 1).double()
    with FlopCounterMode(display=False) as counter:
        expected = Reference(model)(images)
    assert 2 * family.count_macs(subnet) == counter.get_total_flops()
    torch.testing.assert_close(supernet(images, subnet), expected, rtol=0, atol=1e-10)
    own, whole = (each.get_parameter("layers.0.blocks.0.attn.q.bias") for each in (model, supernet))
    assert torch.equal(own.view(4, 5), whole.view(6, 5)[[0, 1, 3, 4]])
    with pytest.raises(s4ext.S4Error, match="num_heads must be even"):
        s4ext.SearchSpace(family, **choices | {"num_heads": [2, 3]})


def test_an_odd_width_is_refused_with_the_nearest_that_work():
    with pytest.raises(s4ext.S4Error, match="such as 62 or 64"):
        s4ext.SearchSpace(s4ext.Shunted(), embed_dim=[56, 63], depth=4, mlp_ratio=4)

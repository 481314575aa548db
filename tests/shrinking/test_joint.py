"""The schedules, the joint guess, and distillation with fewer tokens."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch

import s4ext
from s4ext.refitting.supernet import whole_space
from s4ext.shrinking.alignment import on_grid, outputs_and_tokens
from s4ext.shrinking.distillation import Distillation
from s4ext.shrinking.joint import JointGuess
from s4ext.shrinking.tokens import (
    even_schedule,
    measured_schedule,
    merge_harms,
    patches_left,
    token_choices,
    without_tokens,
)
from s4ext.steps.merge import Merge
from s4ext.supernet.network import LiveWeights
from tests.refitting.models import original, pictures, refitted, source

FAMILY = s4ext.ViT(image_size=32, patch_size=4, num_classes=3, head_dim=8, by_channels=True)
WEIGHTS = whole_space(s4ext.Model(FAMILY, s4ext.Subnet(16, 4, num_heads=2, mlp_channels=48)))
SPACE = WEIGHTS.extended(**token_choices(WEIGHTS, True, True))
WHOLE = int(SPACE.family.count_macs(SPACE.largest))


def harm_of(subnet, size, merges, weights):
    left = np.array(patches_left((subnet.image_size // 4) ** 2, subnet.merged_tokens))
    kept = np.concatenate([np.array(subnet.num_heads) / 2, np.array(subnet.mlp_channels) / 48])
    cut = np.square(1 - kept).sum() + (16 - subnet.embed_dim)
    merged = np.square(1 - left[1:] / left[0]).sum()
    return size * (1 - subnet.image_size / 32) ** 2 + merges * merged + weights * cut


def guessing(*prices):
    """A joint guess, and its score, where each means has a known price."""

    def score(subnets):
        return np.array([-harm_of(each, *prices) for each in subnets])

    curves = {
        axis: [prices[2] * (1 - value / own[-1]) ** 2 for value in own]
        for axis, own in WEIGHTS.axes.items()
        if "." in axis
    }
    return JointGuess(SPACE, curves, merge_harms(SPACE, score)), score


def test_each_family_gets_the_dimensions_that_it_can_have():
    assert token_choices(WEIGHTS, True, False) == {"image_size": [8, 12, 16, 20, 24, 28, 32]}
    assert token_choices(WEIGHTS, False, True) == {"merged_tokens": [list(range(33))] * 4}
    assert list(token_choices(whole_space(original("relative")), True, True)) == ["image_size"]
    assert token_choices(whole_space(original("swin")), True, True) == {}


@pytest.mark.parametrize(
    ("patch", "width", "depth", "sizes"),
    [(16, 768, 12, 11), (14, 384, 12, 13), (14, 768, 12, 13), (16, 1024, 24, 8), (14, 1536, 40, 4)],
)
def test_large_models_keep_every_dimension(patch, width, depth, sizes):
    whole = s4ext.Subnet(width, depth, num_heads=width // 64, mlp_channels=4 * width)
    with torch.device("meta"):
        weights = whole_space(s4ext.Model(s4ext.ViT(patch_size=patch, by_channels=True), whole))
    axes = weights.extended(**token_choices(weights, True, True)).axes
    assert len(axes["image_size"]) == sizes and axes["image_size"][-1] == 224
    assert len(axes["merged_tokens.0"]) >= 15 and axes["key_dim"][-1] == 64 > axes["key_dim"][0]


def test_the_patches_left_are_those_of_the_steps():
    random = np.random.default_rng(0)
    for side in SPACE.axes["image_size"] * 3:
        tokens = {"image_size": side, "merged_tokens": random.integers(20, size=4).tolist()}
        subnet = s4ext.Subnet(**SPACE.largest.to_dict() | tokens)
        left = patches_left((subnet.image_size // 4) ** 2, subnet.merged_tokens)
        steps = [step for step in SPACE.family.steps(subnet) if isinstance(step, Merge)]
        expected = [(before, before - after) for before, after in pairwise(left) if before > after]
        assert [(step.tokens - 1, step.count) for step in steps] == expected


@pytest.mark.parametrize("seed", range(4))
def test_the_measured_schedule_is_the_least_of_all(seed):
    random, counts = np.random.default_rng(seed), [0, 2, 4, 6]
    harms, strength = random.uniform(0.1, 1, 3), random.uniform(0.45, 0.6)

    def total(merges):
        left = np.array(patches_left(13, merges))
        lost = np.diff((13 / left - 1) ** 1.5) * (3 - 2 * left[1:] / left[:-1])
        return harms @ lost + 10 ** (8 * strength - 4) * left[1:].sum() / 13

    found = measured_schedule(counts, harms.tolist(), 1.5)(13, strength)
    assert any(found) and total(found) == pytest.approx(min(map(total, product(counts, repeat=3))))


def test_the_even_schedule_runs_from_nothing_to_half_in_every_block():
    schedule = even_schedule(range(33), 4)
    assert [schedule(64, own) for own in (0, 0.25, 1)] == [[0] * 4, [8] * 4, [32] * 4]
    assert schedule(64, 2.5 / 32) == [3, 2, 3, 2]


@pytest.mark.parametrize(
    ("prices", "means"),
    [
        ((1, 1e4, 1e4), "smaller image"),
        ((1e4, 1, 1e4), "merging"),
        ((1e4, 1e4, 1), "fewer weights"),
    ],
)
def test_where_one_means_is_far_cheaper_the_guess_uses_it(prices, means):
    (joint, score), budget = guessing(*prices), s4ext.Budget(macs=WHOLE * 0.6)
    alone = joint.alone(budget, score)
    assert budget.allows(SPACE.family, list(alone.values())).tolist() == [True] * 3
    assert max(alone, key=lambda name: score([alone[name]])[0]) == means
    assert score([joint.best(budget, score, score)])[0] >= 1.1 * score([alone[means]])[0]
    assert without_tokens(alone["merging"]) == without_tokens(alone["smaller image"])
    assert alone["merging"].image_size == alone["fewer weights"].image_size == 32
    assert not any(alone["smaller image"].merged_tokens + alone["fewer weights"].merged_tokens)


def test_where_all_cost_about_the_same_a_mix_beats_each_and_fills_the_budget():
    (joint, score), budget = guessing(20, 1, 1), s4ext.Budget(macs=WHOLE * 0.4)
    best = joint.best(budget, score, score)
    assert score([best])[0] > 0.8 * max(score(list(joint.alone(budget, score).values())))
    assert 0.95 * budget.macs < SPACE.family.count_macs(best) <= budget.macs


def test_a_limit_on_parameters_is_met_too_and_a_hopeless_one_is_refused():
    joint, score = guessing(1, 1, 1)
    params = SPACE.family.count_params(SPACE.largest)
    budget = s4ext.Budget(params=params * 0.6, macs=WHOLE * 0.3)
    assert budget.allows(SPACE.family, joint.best(budget, score, score))
    assert list(joint.alone(budget, score)) == ["fewer weights"]
    with pytest.raises(s4ext.BudgetError, match="nothing within"):
        joint.best(s4ext.Budget(macs=10), score, score)


def student(kind, side, merges):
    supernet = refitted(kind)[0]
    tokens = supernet.extended(**token_choices(supernet.space, True, True))
    values = supernet.space.largest.to_dict() | {"image_size": side, "merged_tokens": merges}
    return tokens.extract(s4ext.Subnet(**values))


def test_a_merged_token_is_repeated_in_the_places_of_its_patches():
    model = student("mae", 32, [20, 0, 9])
    model.state_dict()["pos_embed"].zero_()
    # Two colours, so that only patches of one colour are alike.
    is_light = torch.rand(1, 8, 8, generator=torch.Generator().manual_seed(0)) > 0.5
    images = is_light.float().kron(torch.ones(1, 4, 4)).expand(1, 3, -1, -1)
    outputs, tokens = outputs_and_tokens(model.steps(model.subnet), LiveWeights(model), images)
    torch.testing.assert_close(outputs, model(images))
    is_like_first = (tokens[0] - tokens[0, 0]).norm(dim=1) < 1e-3
    assert is_like_first.tolist() == (is_light == is_light[0, 0, 0]).flatten().tolist()


def test_a_coarser_grid_keeps_the_learned_tokens_and_tells_rows_from_columns():
    rows = torch.arange(8.0).repeat_interleave(8)
    found = on_grid(torch.cat([torch.tensor([-7.0]), rows])[None, :, None], 17, 1)[0, :, 0]
    expected = torch.tensor([-7, *torch.tensor([0.5, 2.5, 4.5, 6.5]).repeat_interleave(4)])
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("kind", "side", "dtype"),
    [("dinov2", 8, torch.bfloat16), ("mae", 24, torch.float32), ("siglip", 12, torch.float32)],
)
def test_distillation_helps_a_student_with_fewer_tokens(kind, side, dtype):
    model, supernet = student(kind, side, [2, 4, 1]), refitted(kind)[0]
    images = pictures(supernet, 128, seed=99)
    aim = original(kind)(images).detach()

    def error():
        small = torch.nn.functional.interpolate(images, side, mode="bicubic", antialias=True)
        return float(1 - torch.cosine_similarity(model(small).detach(), aim).mean())

    before, run = error(), Distillation(model, supernet, source(supernet, 128, 1), 4, dtype=dtype)
    for _ in range(4):
        run.run_epoch()
    assert error() < 0.97 * before

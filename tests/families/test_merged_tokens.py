"""How many tokens each block of a ViT merges away, as a dimension."""

import json

import pytest
import torch
import torch.nn.functional as F

import s4ext
from s4ext.report import tables
from s4ext.report.record import read_run
from s4ext.steps.mlp import Mlp
from tests import tome
from tests.evaluation.test_program import both_walks
from tests.networks import random_images, small_supernet
from tests.pipeline import tiny
from tests.pretrained.originals import assert_largest_is, timm_vit

CHOICES = {"embed_dim": [16, 24], "depth": 3, "num_heads": [0, 2], "mlp_channels": [0, 9]}
TOKENS = {"image_size": [12, 20], "merged_tokens": [0, 2, 50]}
OPTIONS = [
    {"refit": True},
    {"pool": "mean", "prefix_tokens": 0},
    {"pool": "attention", "pool_channels": 5, "prefix_tokens": 2},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_subnets_and_their_models_merge_as_the_paper_says(options, tmp_path):
    plain = small_supernet(CHOICES, image_size=20, by_channels=True, **options)
    plain.extended(**TOKENS).save(tmp_path)
    supernet = s4ext.Supernet.load(tmp_path).double()
    images = random_images(supernet.family, 1).double()
    for subnet in supernet.space.sample(5, seed=2):
        supernet.extract(subnet).save(tmp_path)
        model = s4ext.Model.load(tmp_path)
        own = F.interpolate(images, subnet.image_size, mode="bicubic", antialias=True)
        expected = tome.vit(model, own[0])[0][None]
        torch.testing.assert_close(model(own), expected)
        torch.testing.assert_close(supernet(images, subnet), expected)
        assert supernet.family.count_params(subnet) == sum(p.numel() for p in model.parameters())


def test_resized_subnets_merge_in_cpp_as_in_pytorch():
    supernet = small_supernet(CHOICES, image_size=20, by_channels=True, refit=True)
    supernet = supernet.extended(**TOKENS)
    subnets, images = supernet.space.sample(6), random_images(supernet.family, 2)
    in_cpp, in_python = both_walks(supernet, subnets, 2)
    assert torch.equal(in_cpp, in_python)
    logits = s4ext.Evaluator(supernet, torch.float32, "native").logits(subnets, images)
    expected = torch.stack([supernet(images, subnet) for subnet in subnets])
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


def test_a_block_merges_at_most_half_of_its_patches():
    family = s4ext.ViT(image_size=20, patch_size=4, merges=True)
    subnet = s4ext.Subnet(8, 6, 1, 1, merged_tokens=[0, 99, 99, 99, 99, 99])
    mlps = [step for step in family.steps(subnet) if isinstance(step, Mlp)]
    assert [step.tokens - 1 for step in mlps] == [25, 13, 7, 4, 2, 1]


def test_the_largest_subnet_is_the_pretrained_model():
    original = timm_vit()
    supernet = s4ext.Supernet.from_pretrained(original, merged_tokens=[[0, 2], [0, 3]])
    assert supernet.space.smallest.merged_tokens == (2, 3)
    assert_largest_is(original, supernet)


def test_a_space_names_the_option_that_it_needs():
    with pytest.raises(s4ext.S4Error, match=r"build the space on ViT\(merges=True\)"):
        s4ext.SearchSpace(s4ext.ViT(), embed_dim=8, depth=1, merged_tokens=[0, 1])


def test_relative_positions_cannot_merge():
    with pytest.raises(s4ext.S4Error, match="merging tokens needs relative_position=False"):
        small_supernet(relative_position=True).extended(merged_tokens=[0, 1])


def test_a_run_searches_both_dimensions(tmp_path, command, monkeypatch):
    # As in a space whose totals are too many to list.
    monkeypatch.setattr("s4ext.space.chain.shares._MAX_PATHS", 0)
    job = tiny.write_job(tmp_path)
    config = tiny.CONFIG.replace("image_size: 8, patch_size: 4", "patch_size: 2")
    config = config.replace("space: {", "space: {image_size: [6, 8], merged_tokens: [0, 2], ")
    config = config.replace("[8, 16, 24], depth: [1, 2, 3]", "16, depth: 2")
    (job / "tiny.yaml").write_text(config.replace("params: 4.5k", "macs: 30k"))
    status, out, _ = command("space", job / "tiny.yaml", "--data", job / "data", "--json")
    assert status == 0 and json.loads(out)["family"]["image_size"] == 8
    quick = "explore.iterations=1", "train.epochs=1", "retrain.epochs=1"
    tiny.run(job, job / "out", *quick)
    assert tables.spaces(read_run(job / "out")).rows[0][-1].startswith("about ")
    model = s4ext.Model.load(job / "out")
    assert model.family.image_size == model.subnet.image_size < 8
    assert model.family.count_macs(model.subnet) <= 30_000
    assert command("evaluate", job / "out", "--data", job / "data")[0] == 0

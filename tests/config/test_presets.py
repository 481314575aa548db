import math

import pytest
import torch

import s4ext
from s4ext.cli.options import load_config
from s4ext.config.presets import presets
from s4ext.pipeline.preparation import set_up, space_for
from tests.families.backbones import tiny_backbone, tiny_clip

BUDGETS = {"vit": 30_000_000, "swin": 30_000_000, "shunted": 22_000_000, "clip": 5_000_000}
CLASSES = {"cifar10": 10, "cifar100": 100, "tiny-imagenet": 200, "sun397": 397}
# The paper's Table 10, for 10 classes.
HAND_DESIGNED = {"vit": 28.71e6, "swin": 27.525e6, "shunted": 21.895e6}


@pytest.mark.parametrize("search", BUDGETS)
def test_each_paper_preset_is_legal_and_its_budget_binds(search):
    for data_set, classes in CLASSES.items():
        config = load_config(f"paper-{search}-{data_set}", None)
        space, budget = space_for(config, None, in_chans=3), config.budget.build()
        assert (space.family.num_classes, space.family.image_size) == (classes, 224)
        assert budget.params == BUDGETS[search] and space.is_legal(budget)
        assert 0 < len(space.neighbors(budget)) < len(space.neighbors())
        assert (config.train.mixup, config.retrain.rand_augment) == (0.8, 9)
        assert config.model_dump(exclude={"family"}) == load_config(
            f"paper-{search}", None
        ).model_dump(exclude={"family"})
        if classes == 10 and search in HAND_DESIGNED:
            assert 0.85 < space.family.count_params(space.center) / HAND_DESIGNED[search] <= 1


@pytest.mark.parametrize("search", BUDGETS)
def test_each_paper_preset_trains_and_scores(search, tmp_path):
    """At full size, but for the frozen CLIP. A search's presets differ only in their classes."""
    small_clip = [f"family.backbone={tiny_clip(tmp_path)}", "space.depth=[3, 4]"]
    overrides = ["train.epochs=2", "train.batch_size=2", *(small_clip if search == "clip" else [])]
    config = load_config(f"paper-{search}-sun397", overrides)
    space = space_for(config, None, in_chans=3)
    torch.manual_seed(0)
    supernet = s4ext.Supernet(space)
    images, labels = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8), torch.tensor([0, 396])
    before = supernet.state_dict()["head.bias"].clone()

    epochs = s4ext.train(supernet, (images, labels), **vars(config.train))
    assert [epoch.loss for epoch in epochs] == pytest.approx([math.log(397)] * 2, abs=1.5)
    assert (supernet.state_dict()["head.bias"] > before)[labels].all()

    (subnet,) = space.sample(1, budget=config.budget.build())
    (logits,) = s4ext.Evaluator(supernet, torch.float32, "native").logits([subnet], images)
    with torch.no_grad():
        torch.testing.assert_close(logits, supernet.eval()(images, subnet), atol=1e-3, rtol=1e-3)


def test_the_staged_preset_is_legal_and_holds_s3_t():
    config = load_config("staged-swin", None)
    space, budget = space_for(config, None, num_classes=1000, in_chans=3), config.budget.build()
    assert space.is_legal(budget) and space.family.count_params(space.center) == 28_288_354
    assert s4ext.Subnet(96, [2, 2, 6, 2], [3, 6, 12, 24], 4, window_size=[7, 7, 14, 7]) in space


@pytest.mark.parametrize("name", [name for name in presets() if name.startswith("small-")])
def test_each_small_preset_has_a_budget_that_binds(name, tmp_path):
    overrides = []
    if name == "small-ladder":
        like_dinov2 = {"embed_dim": 384, "patch_size": 14, "img_size": 56, "mlp_ratio": 0.1}
        overrides = [f"family.backbone={tiny_backbone(tmp_path, **like_dinov2)}"]
    setup = set_up(load_config(name, overrides))
    assert 0.2 < setup.space.share_within(setup.budget) < 0.8
    assert 0 < len(setup.space.neighbors(setup.budget)) < len(setup.space.neighbors())
    on_tiny_imagenet = space_for(setup.config, None, num_classes=200, in_chans=3)
    assert on_tiny_imagenet.is_legal(setup.budget)

"""A saved ladder decoder finds its backbone again, and notices if that has changed."""

import copy
import gc
import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import s4ext
from s4ext.families.ladder import LadderDecoder
from tests.families.backbones import tiny_backbone, tiny_clip
from tests.families.ladders import CHOICES, labelled_pixels, small_ladder

SUBNET = s4ext.Subnet(embed_dim=16, depth=2, mlp_ratio=1)
PIXELS, _ = labelled_pixels(2)
each_library = pytest.mark.parametrize("make", [tiny_backbone, tiny_clip])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "frozen"


def saved(backbone, destination):
    """The logits of a network that is on disk, and no longer in memory."""
    supernet = small_ladder(backbone)
    supernet.save(destination)
    supernet.extract(SUBNET).save(destination)
    logits = supernet(PIXELS, SUBNET).detach()
    del supernet
    gc.collect()
    return logits


def edit_weights(folder, edit):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(weights, next(name for name in weights if "text" not in name and "fc1.weight" in name))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@each_library
def test_a_relative_folder_is_found_from_anywhere(tmp_path, folder, monkeypatch, make):
    make(folder)
    monkeypatch.chdir(tmp_path)
    logits = saved("frozen", tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    assert torch.equal(s4ext.Supernet.load(".")(PIXELS, SUBNET), logits)
    assert torch.equal(s4ext.Model.load(".")(PIXELS), logits)


def test_a_moved_backbone_is_found_beside_the_file(tmp_path, folder):
    logits = saved(tiny_backbone(folder), tmp_path / "out")
    folder.rename(tmp_path / "elsewhere")
    with pytest.raises(s4ext.S4Error, match=r"no longer in .*frozen: .* or in .*out.backbone"):
        s4ext.Model.load(tmp_path / "out")
    shutil.copytree(tmp_path / "elsewhere", tmp_path / "out" / "backbone")
    assert torch.equal(s4ext.Model.load(tmp_path / "out")(PIXELS), logits)


@each_library
def test_one_changed_weight_is_refused(tmp_path, folder, make):
    saved(make(folder), tmp_path)
    edit_weights(folder, lambda weights, name: weights[name][0, 0].add_(1e-6))
    with pytest.raises(s4ext.S4Error, match="not the one that these weights were trained on"):
        s4ext.Model.load(tmp_path)


@pytest.mark.parametrize(
    ("make", "section", "change"),
    [
        (tiny_backbone, "model_args", {"num_heads": 3}),
        (tiny_clip, "vision_config", {"hidden_act": "gelu"}),
    ],
)
def test_a_changed_config_with_the_same_weights_is_refused(tmp_path, folder, make, section, change):
    saved(make(folder), tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config[section] |= change
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(s4ext.S4Error, match="not the one that these weights were trained on"):
        s4ext.Supernet.load(tmp_path)


def test_a_network_keeps_its_backbone_and_a_new_one_reads_the_folder(folder):
    old = small_ladder(tiny_backbone(folder))
    logits = old(PIXELS, SUBNET)
    new = small_ladder(tiny_backbone(folder, seed=1))
    assert not torch.allclose(new(PIXELS, SUBNET), logits, atol=0.01)
    for model in (old.extract(SUBNET), pickle.loads(pickle.dumps(old.extract(SUBNET)))):
        assert torch.equal(model(PIXELS), logits)
    assert torch.equal(copy.deepcopy(old)(PIXELS, SUBNET), logits)


@each_library
def test_weights_in_use_do_not_change_with_their_file(tmp_path, folder, make):
    supernet = small_ladder(make(folder))
    logits = supernet(PIXELS, SUBNET)
    make(tmp_path / "other", seed=1)
    with (folder / "model.safetensors").open("r+b") as file:
        file.write((tmp_path / "other" / "model.safetensors").read_bytes())
    assert torch.equal(supernet(PIXELS, SUBNET), logits)
    # Another type takes another copy of the backbone.
    torch.testing.assert_close(supernet.double()(PIXELS, SUBNET).float(), logits, rtol=0, atol=1e-4)


def test_sizes_follow_a_folder_that_now_holds_a_wider_model(folder):
    sizes = []
    for width in (24, 32):
        family = LadderDecoder(backbone=tiny_backbone(folder, embed_dim=width), head_dim=8)
        sizes.append(family.count_params(SUBNET))
    assert sizes[1] - sizes[0] == 2 * 8 * (2 + 2 * 16)


@each_library
def test_counting_needs_no_weights_and_a_supernet_needs_them_all(folder, make):
    make(folder)
    edit_weights(folder, dict.pop)
    space = s4ext.SearchSpace(LadderDecoder(backbone=folder, head_dim=8), **CHOICES)
    with pytest.raises(s4ext.S4Error, match=r"fc1\.weight"):
        s4ext.Supernet(space)
    (folder / "model.safetensors").unlink()
    assert LadderDecoder(backbone=folder, head_dim=8) == space.family
    with pytest.raises(s4ext.S4Error, match="cannot load the weights"):
        s4ext.Supernet(space)


def test_a_folder_with_no_processor_gets_clips_statistics(folder):
    tiny_clip(folder)
    (folder / "preprocessor_config.json").unlink()
    family = LadderDecoder(backbone=folder)
    assert family.image_size == 16
    assert family.preprocessing()[1] == pytest.approx((0.26862954, 0.26130258, 0.27577711))


def test_a_vit_with_a_head_and_no_pooler_is_found_again(tmp_path, folder):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.ViTConfig(num_hidden_layers=3, image_size=16, patch_size=4, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    with pytest.warns(s4ext.S4Warning, match=r"using mean \(0.5, 0.5, 0.5\)"):
        logits = saved(folder, tmp_path)
        assert torch.equal(s4ext.Model.load(tmp_path)(PIXELS), logits)

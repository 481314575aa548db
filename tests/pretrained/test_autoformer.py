import json
from fractions import Fraction

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

import s4ext
from s4ext import S4Error, SearchSpace, Subnet, Supernet
from s4ext.pretrained.heads import with_classes
from tests.networks import random_images
from tests.pretrained import checkpoints
from tests.pretrained.checkpoints import YAML, random_weights, write

RETRAINED = Subnet(embed_dim=40, depth=2, num_heads=[1, 2], mlp_ratio=[2, 1.5])
CONFIG = {"layer_num": 2, "embed_dim": [40, 40], "num_heads": [1, 2], "mlp_ratio": [2.0, 1.5]}


def assert_every_path_gives(expected, supernet, subnets, images, folder):
    supernet.save(folder)
    loaded = Supernet.load(folder)
    models = []
    for subnet in subnets:
        loaded.extract(subnet).save(folder)
        models.append(s4ext.Model.load(folder))
    results = [
        torch.stack([supernet(images, subnet) for subnet in subnets]),
        torch.stack([model(images) for model in models]),
        *(
            s4ext.Evaluator(loaded, torch.float32, backend).logits(subnets, images)
            for backend in ("native", "torch")
        ),
    ]
    for result in results:
        torch.testing.assert_close(result, expected.float(), rtol=0, atol=1e-4)
    numel = [sum(p.numel() for p in model.parameters()) for model in models]
    assert supernet.family.count_params(subnets).tolist() == numel


def test_counts_and_logits_are_the_official_ones(reference_data, tmp_path):
    folder = reference_data / "autoformer"
    supernet = Supernet.from_autoformer(folder / "supernet.pth", folder / "supernet.yaml")
    rows = json.loads((folder / "subnets.json").read_text())
    subnets = [Subnet(**row["subnet"]) for row in rows]
    assert supernet.family.count_params(subnets).tolist() == [row["params"] for row in rows]
    expected = load_file(folder / "expected.safetensors")
    assert_every_path_gives(expected["logits"], supernet, subnets, expected["images"], tmp_path)


@pytest.mark.parametrize("gp", [True, False])
@pytest.mark.parametrize("relative", [True, False])
def test_subnets_that_differ_only_in_heads_each_get_their_own_bias(tmp_path, gp, relative):
    supernet = Supernet.from_autoformer(*write(tmp_path, gp=gp, relative_position=relative))
    subnets = [Subnet(40, len(h), h, 1.5) for h in ([1], [2], [1, 1], [1, 2], [2, 1], [2, 2])]
    images, weights = random_images(supernet.family, 3), random_weights(relative)
    expected = torch.stack([checkpoints.logits(weights, s, images, gp) for s in subnets])
    assert_every_path_gives(expected, supernet, subnets, images, tmp_path)


def test_the_bias_gets_autoformers_gradient_and_trains(tmp_path):
    supernet, weights = Supernet.from_autoformer(*write(tmp_path)), random_weights()
    images, name = random_images(supernet.family, 16), "blocks.0.attn.qkv.bias"
    weights[name].requires_grad_()
    for subnet in (supernet.space.smallest, supernet.space.largest):
        supernet(images, subnet).square().mean().backward()
        checkpoints.logits(weights, subnet, images).square().mean().backward()
    bias = supernet.get_parameter(name)
    torch.testing.assert_close(bias.grad, weights[name].grad[: len(bias)], rtol=0, atol=1e-5)

    evaluator, subnets = s4ext.Evaluator(supernet, torch.float32, "native"), [RETRAINED]
    before = evaluator.logits(subnets, images)
    s4ext.train(supernet, (images, torch.arange(16) % 5), epochs=3)
    after = evaluator.logits(subnets, images)
    assert not torch.equal(bias, weights[name][: len(bias)])
    assert not torch.allclose(after, before, atol=1e-3)
    torch.testing.assert_close(after[0], supernet(images, RETRAINED), rtol=0, atol=1e-4)


@pytest.mark.parametrize("prefix", ["module.", "model.", "model._orig_mod.module."])
def test_prefixes_and_lightnings_layout_change_nothing(tmp_path, prefix):
    checkpoint, config = write(tmp_path, gp=False)
    expected = Supernet.from_autoformer(checkpoint, config)
    assert expected.preprocessing.mean == (0.485, 0.456, 0.406)
    weights = {prefix + name: value for name, value in random_weights().items()}
    options = checkpoints.OPTIONS | {"gp": False, "rate": Fraction(1, 2)}
    weights["criterion.weight"] = torch.ones(5)
    torch.save({"state_dict": weights, "hyper_parameters": options}, checkpoint)
    supernet = Supernet.from_autoformer(checkpoint, config)
    assert supernet.space == expected.space
    torch.testing.assert_close(supernet.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_bare_weights_of_another_size_need_their_options(tmp_path):
    checkpoint, config = write(tmp_path)
    torch.save(random_weights(), checkpoint)
    with pytest.raises(S4Error, match=r"not of a published size.*pool="):
        Supernet.from_autoformer(checkpoint, config)
    assert Supernet.from_autoformer(checkpoint, config, pool="cls").family.pool == "cls"


def test_bare_weights_of_a_published_size_are_taken_for_that_model(tmp_path):
    sizes = {192: 256, 384: 512, 576: 768}
    weights = {
        name.replace("blocks.0", f"blocks.{block}"): torch.zeros(()).expand(
            [sizes.get(size, size) for size in value.shape]
        )
        for name, value in random_weights().items()
        if not name.startswith("blocks.1")
        for block in range(14)
    }
    checkpoint, config = write(tmp_path)
    torch.save({"model": weights}, checkpoint)
    config.write_text(YAML[YAML.index("SEARCH_SPACE") :])
    with pytest.warns(s4ext.S4Warning, match="--gp"):
        assert Supernet.from_autoformer(checkpoint, config).family.pool == "mean"


@pytest.mark.parametrize(
    ("retrain", "grown"),
    [
        ({"MLP_RATIO": [1.0, 1.75]}, {}),
        ({"NUM_HEADS": [3, 1]}, {"num_heads": (1, 2, 3)}),
        ({"EMBED_DIM": 32}, {"embed_dim": (24, 32, 40)}),
    ],
)
def test_a_files_subnet_runs_though_its_search_space_lacks_it(tmp_path, retrain, grown):
    checkpoint, config = write(tmp_path)
    document = yaml.safe_load(YAML)
    document["RETRAIN"] |= retrain
    config.write_text(yaml.safe_dump(document))
    supernet, subnet = Supernet.from_autoformer(checkpoint, config), Subnet.from_autoformer(config)
    assert supernet.space.choices == SearchSpace.from_autoformer(config).choices | grown
    images = random_images(supernet.family, 2)
    expected = checkpoints.logits(random_weights(), subnet, images)[None]
    assert_every_path_gives(expected, supernet, [subnet], images, tmp_path)
    with pytest.raises(S4Error, match=r"mlp_ratio 2\.5 is outside the supernet"):
        supernet(images, Subnet(40, 2, 1, 2.5))


def imagenet_weights():
    head = torch.randn(1000, checkpoints.WIDTH, generator=torch.Generator().manual_seed(0))
    return random_weights() | {"head.weight": head, "head.bias": torch.arange(1000.0)}


def test_imagenets_classes_have_their_names_and_keep_their_rows(tmp_path):
    supernet = Supernet.from_autoformer(*write(tmp_path, imagenet_weights(), data_set="IMNET"))
    assert supernet.class_names[340] == "zebra"
    changed = with_classes(supernet, ["n03126707", "unicorn", "Zebra"])
    images = random_images(supernet.family, 2)
    expected = supernet(images, RETRAINED)[:, [517, 340]]
    torch.testing.assert_close(changed(images, RETRAINED)[:, [0, 2]], expected)
    assert changed.head.bias[1] == 0
    assert Supernet.from_autoformer(*write(tmp_path)).class_names is None
    other = write(tmp_path, imagenet_weights(), data_set="INAT")
    assert Supernet.from_autoformer(*other).class_names is None


@pytest.mark.parametrize("weights", [imagenet_weights, random_weights])
def test_training_starts_from_a_checkpoint_with_other_classes(tmp_path, command, weights):
    checkpoint, config = write(tmp_path, weights())
    pixels = np.random.default_rng(0).integers(256, size=(60, 12, 12, 3), dtype=np.uint8)
    for index, picture in enumerate(pixels):
        folder = tmp_path / "photos" / ("n01443537", "unicorn", "zebra")[index % 3]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{index}.png")
    start, brief = ("--start", checkpoint, "--space", config), "train={epochs: 1, lr: 1e-12}"
    status, _, errors = command("train", *start, "--data=photos", "--out=out", "--set", brief)
    assert status == 0, errors
    trained = Supernet.load(tmp_path / "out")
    assert trained.class_names == ("n01443537", "unicorn", "zebra")
    expected = [1, 0, 340] if weights is imagenet_weights else [0, 0, 0]
    assert trained.head.bias.tolist() == pytest.approx(expected, abs=1e-6)
    torch.testing.assert_close(trained.cls_token, weights()["cls_token"][..., :40])


def without(name):
    return {key: value for key, value in random_weights().items() if key != name}


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (random_weights, {"change_qkv": False}, "without --change_qkv"),
        (random_weights, {"no_abs_pos": True}, "with --no_abs_pos"),
        (random_weights, {"post_norm": True}, "with --post_norm"),
        (random_weights, {"max_relative_position": 7}, "--max_relative_position 7"),
        (random_weights, {"relative_position": False}, "contradict its --relative_position"),
        (lambda: random_weights(entries=16), {}, "--max_relative_position 7"),
        (lambda: random_weights() | {"dist_token": torch.zeros(1)}, {}, "holds dist_token"),
        (lambda: without("pos_embed"), {}, "lacks pos_embed"),
        (lambda: without("blocks.1.fc2.bias"), {}, "no weights for blocks.1.mlp.fc2.bias"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, weights, options, message):
    with pytest.raises(S4Error, match=message):
        Supernet.from_autoformer(*write(tmp_path, weights(), **options))


def test_files_that_are_no_checkpoints_are_refused(tmp_path):
    checkpoint, config = write(tmp_path)
    whole = checkpoint.read_bytes()
    for contents in (b"", YAML.encode(), b"<html>", whole[:5000], whole[:-5000]):
        checkpoint.write_bytes(contents)
        with pytest.raises(S4Error, match=r"supernet\.pth.* checkpoint"):
            Supernet.from_autoformer(checkpoint, config)
    torch.save({"state": {}}, checkpoint)
    with pytest.raises(S4Error, match='no weights under "model"'):
        Supernet.from_autoformer(checkpoint, config)
    with pytest.raises(S4Error, match="No such file"):
        Supernet.from_autoformer(tmp_path / "absent.pth", config)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("EMBED_DIM: 192", "EMBED_DIM: 256", "SUPERNET with EMBED_DIM 256"),
        ("- 24", "- 200", "embed_dim 200.* fill 192"),
        ("- 1\n    - 2\n  DEPTH:\n", "- 4\n  DEPTH:\n", "num_heads 4.* fill 3"),
        ("- 1.5\n    - 2.0", "- 10", r"fc1.weight needs the shape \[400, 40\]"),
        ("SEARCH_SPACE", "SPACE", "supernet.yaml: there is no SEARCH_SPACE"),
        ("  DEPTH:\n", "  DEPTHS:\n", "not .*'DEPTHS'"),
        ("  DEPTH:\n", "\tDEPTH:\n", "line 13: .*use spaces, not tabs"),
    ],
)
def test_a_file_that_does_not_suit_the_checkpoint_is_refused(tmp_path, old, new, message):
    checkpoint, config = write(tmp_path)
    config.write_text(YAML.replace(old, new))
    with pytest.raises(S4Error, match=message):
        Supernet.from_autoformer(checkpoint, config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_a_space_and_a_subnet(tmp_path, encoding):
    path = tmp_path / "AutoFormer-T.yaml"
    path.write_text(YAML, encoding, newline="\r\n")
    choices = {"embed_dim": [24, 40], "depth": [1, 2], "num_heads": [1, 2], "mlp_ratio": [1.5, 2]}
    published = s4ext.ViT(relative_position=True, pool="mean", moving_qkv_bias=True)
    assert SearchSpace.from_autoformer(path) == SearchSpace(published, **choices)
    assert SearchSpace.from_autoformer(str(path), s4ext.ViT()).family == s4ext.ViT()
    assert Subnet.from_autoformer(path) == RETRAINED


def test_blocks_and_config_dicts_are_subnets():
    document = yaml.safe_load(YAML)
    longer = CONFIG | {"num_heads": [1, 2, 1], "embed_dim": [40, 40, 24]}
    for form in (document, document["RETRAIN"], CONFIG, longer):
        assert Subnet.from_autoformer(form) == Subnet.from_dict(form) == RETRAINED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embed_dim": [40, 24]}, "share one embed_dim"),
        ({"num_heads": [1]}, "1 values for 2 blocks"),
        ({"depth": 3}, "takes EMBED_DIM"),
    ],
)
def test_wrong_config_dicts_are_refused(change, message):
    with pytest.raises(S4Error, match=message):
        Subnet.from_autoformer(CONFIG | change)

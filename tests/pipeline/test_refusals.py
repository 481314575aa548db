"""What `s4ext run` refuses before its first epoch, as its user sees it."""

import json
import re
import struct
import zipfile
import zlib

import numpy as np
import pytest
import torch

import s4ext
from s4ext.pipeline import preparation
from s4ext.ranks import Ranks
from s4ext.training.recipe import Recipe
from tests.data.parquet_files import encoded, noise, write_split
from tests.families.test_every_family import SPACES
from tests.pipeline import tiny

CPU = torch.device("cpu")


@pytest.fixture
def refusal(command, job, tmp_path):
    """The one line with which the tiny job ends, before any training, when given these options."""

    def refusal(*options, data=job / "data"):
        status, out, err = command("run", job / "tiny.yaml", "--data", data, *options)
        assert (status, out) == (2, "") and "Train" not in err
        assert not list(tmp_path.rglob("*.safetensors"))
        *_, line = err.splitlines()
        assert line.startswith("error: ") and len(line) < 400
        return line

    return refusal


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("retrain.epoks=3", "did you mean retrain.epochs?"),
        ("retrain={epochs: 1, epochs: 2}", "epochs is already set"),
        ("budget.flops=1G", "did you mean budget.macs?"),
        ("budget.params=100", "No shift nearby is legal"),
        ("budget.macs=100", "No shift nearby is legal"),
        ("budget={min_params: 3284, params: 3285}", "no subnet meets the limits"),
        ("space.embed_dim=[16, 24, 32]", "The nearest legal shift has"),
        ("device=cuda:99", "no device cuda:99"),
        ("space.embed_dim=[8, 16, 1000000]", "lower the space's largest choices"),
        ("retrain.precision=fp16", "retrain.precision must be 'auto', 'fp32' or 'bf16'"),
        ("retrain.lr=nan", "retrain.lr must be less than"),
        ("family.in_chans=2", "1 or 3"),
        (f"space.embed_dim={list(range(1, 257))}", "embed_dim takes 1 to 255 values"),
        ("space.depth=[1, 257]", "depth must be above 0 and at most 256"),
        (
            f"space={{embed_dim: {list(range(8, 108))}, depth: {list(range(1, 101))}, "
            "num_heads: 1, mlp_ratio: 1}",
            "too many choices",
        ),
        ("family.image_size=8196", "image_size is at most 8,192"),
        ("train" + ".a" * 2000 + "=1", "--set takes key=value"),
    ],
    ids=lambda text: text[:30],
)
def test_settings(refusal, override, message):
    assert message in refusal("--set", override)


@pytest.mark.parametrize("family", [s4ext.ViT, s4ext.Swin, s4ext.Shunted, s4ext.LadderDecoder])
def test_every_family_limits_the_image_size(family):
    with pytest.raises(s4ext.S4Error, match="image_size is at most 8,192, not 8208"):
        family(image_size=8208)


@pytest.mark.parametrize("splits", [("train",), ("train", "val"), ("train", "test")])
def test_too_few_images_to_hold_any_out(refusal, tmp_path, splits):
    for split in splits:
        write_split(tmp_path / f"few/{split}.parquet", noise(9), np.arange(9) % 3)
    assert "too few to hold a tenth out" in refusal(data=tmp_path / "few")


def test_an_image_file_of_too_many_pixels(refusal, tmp_path):
    """Only its header says so, so decoding it would give another message."""
    vast = bytearray(encoded(noise(1)[0]))
    vast[16:24] = struct.pack(">II", 13_378, 13_378)
    vast[29:33] = struct.pack(">I", zlib.crc32(vast[12:29]))
    write_split(tmp_path / "vast/train.parquet", [*noise(29), bytes(vast)], np.arange(30) % 3)
    write_split(tmp_path / "vast/test.parquet", noise(3), range(3))
    assert re.search("29.* too large: .* 178,956,970 pixels", refusal(data=tmp_path / "vast"))


def test_an_array_of_too_many_pixels(refusal, tmp_path):
    np.savez(tmp_path / "vast.npz", labels=np.arange(30) % 3)
    header = {"descr": "|u1", "fortran_order": False, "shape": (30, 13_378, 13_378, 3)}
    with zipfile.ZipFile(tmp_path / "vast.npz", "a") as npz, npz.open("images.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    assert "178,956,970 pixels at most" in refusal(data=tmp_path / "vast.npz")


def test_a_subnet_file_nested_without_end(command, finished, tmp_path):
    (tmp_path / "deep.json").write_text("[" * 100_000)
    status, _, err = command("evaluate", finished[0], "--subnets", "deep.json")
    assert status == 2 and "nested too deeply" in err


def test_a_loss_that_is_not_finite_ends_the_run_with_its_cause(command, job):
    wild = "--set=train={lr: 1e6, weight_decay: 1000, batch_size: 16}"
    status, _, err = command("run", job / "tiny.yaml", "--data", job / "data", wild)
    assert status == 2 and re.search("loss became nan in epoch 1.*rate of 1e\\+06: set", err)


@pytest.mark.parametrize("size", ["30M", "30 m", "3e7"])
def test_a_config_from_windows_with_unsorted_choices(command, tmp_path, size):
    (tmp_path / "clean.yaml").write_text(tiny.CONFIG.replace("4.5k", "30000000"))
    typed = tiny.CONFIG.replace("4.5k", size).replace("[8, 16, 24]", "[24, 8, 16]")
    (tmp_path / "typed.yaml").write_text(typed, "utf-8-sig", newline="\r\n")
    status, out, _ = command("space", "typed.yaml", "--json")
    assert status == 0 and out == command("space", "clean.yaml", "--json")[1]
    assert json.loads(out)["budget"] == {"params": 30_000_000}


@pytest.mark.parametrize("section", ["train", "retrain"])
def test_a_batch_that_no_memory_holds(section):
    family = s4ext.ViT(image_size=1024)
    space = s4ext.SearchSpace(family, embed_dim=384, depth=12, num_heads=6, mlp_ratio=4)
    recipes = {section: Recipe(batch_size=1_000_000)}
    preparation.check_batches(space, CPU, 4, recipes)
    with pytest.raises(s4ext.S4Error, match=f"1,000,000 images .* lower {section}.batch_size"):
        preparation.check_batches(space, CPU, 2_000_000, recipes)


def test_a_retraining_batch_too_small_for_the_ranks():
    recipes = {"train": Recipe(), "retrain": Recipe(batch_size=3)}
    with pytest.raises(s4ext.S4Error, match="retrain: 4 ranks need a batch of at least 4"):
        preparation.check_batches(SPACES["vit"](None), CPU, 1000, recipes, Ranks(0, 4))


def test_weights_that_no_memory_holds():
    space = SPACES["vit"](None)
    preparation.check_memory(space, CPU)
    vast = s4ext.SearchSpace.from_dict(space.family, space.to_dict() | {"embed_dim": 1 << 20})
    with pytest.raises(s4ext.S4Error, match="lower the space's largest choices"):
        preparation.check_memory(vast, CPU)


@pytest.mark.parametrize("name", SPACES)
def test_the_floor_on_memory_is_below_what_autograd_keeps(name, tmp_path):
    supernet = s4ext.Supernet(SPACES[name](tmp_path))
    family, subnet = supernet.family, supernet.space.largest

    def kept_bytes(count):
        images = torch.randn(count, family.in_chans, family.image_size, family.image_size)
        kept = [images]
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
        with hooks, torch.autocast("cpu", torch.bfloat16):
            supernet(images, subnet)
        storages = (tensor.untyped_storage() for tensor in kept)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    assert preparation.least_kept_bytes(family, subnet) <= (kept_bytes(4) - kept_bytes(2)) / 2

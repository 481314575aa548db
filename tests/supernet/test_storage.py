import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import s4ext
from s4ext.supernet import storage
from tests.networks import VARIANTS, randomise, small_supernet


@pytest.mark.parametrize("options", VARIANTS)
def test_supernets_and_models_come_back_whole(tmp_path, options):
    family = small_supernet(**options).family
    space = s4ext.SearchSpace(
        family,
        embed_dim=[20, 30],
        depth=2,
        num_heads=[1, 2],
        mlp_ratio=[1.1, 1.3],
        steps={"mlp_ratio": 0.1},
        per_block=False,
    )
    names = ["é", "猫", '"', "<b>", "1", "", "z"]
    preprocessing = s4ext.Preprocessing(12, (0.1, 0.2, 0.3), (1, 2, 3))
    supernet = randomise(s4ext.Supernet(space, preprocessing, names))
    pixels = torch.randint(256, (2, 3, 12, 12), dtype=torch.uint8)
    supernet.save(tmp_path / "new" / "folder")
    supernet.extract(space.center).save(tmp_path)

    loaded, model = s4ext.Supernet.load(tmp_path / "new" / "folder"), s4ext.Model.load(tmp_path)
    assert (loaded.space, model.subnet) == (space, space.center)
    for network in (loaded, model):
        assert (network.preprocessing, list(network.class_names)) == (preprocessing, names)
    assert torch.equal(loaded(pixels, space.largest), supernet(pixels, space.largest))
    assert torch.equal(model(pixels), supernet.extract(space.center)(pixels))


def test_loading_and_extracting_draw_no_random_numbers(tmp_path):
    small_supernet().save(tmp_path)
    before = torch.get_rng_state()
    supernet = s4ext.Supernet.load(tmp_path)
    supernet.extract(supernet.space.center)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    small_supernet().save(tmp_path)
    before = (tmp_path / "supernet.safetensors").read_bytes()

    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(storage, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        small_supernet(pool="mean").save(tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def rewrite(path, header_change, drop=None):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["s4ext"])
    tensors = {name: value.clone() for name, value in load_file(path).items() if name != drop}
    save_file(tensors, path, {"s4ext": json.dumps(header | header_change)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "there is no supernet.safetensors"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: save_file({"x": torch.ones(1)}, path), "not saved by s4ext"),
        (lambda path: rewrite(path, {"format": 99}), "format 99.*upgrade"),
        (lambda path: rewrite(path, {"family": {"name": "mixer"}}), "mixer"),
        (lambda path: rewrite(path, {}, drop="head.bias"), "head.bias"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, damage, message):
    small_supernet().save(tmp_path)
    damage(tmp_path / "supernet.safetensors")
    with pytest.raises(s4ext.S4Error, match=message):
        s4ext.Supernet.load(tmp_path)


def test_a_saved_file_has_the_mode_of_any_other(tmp_path):
    small_supernet().save(tmp_path)
    (tmp_path / "other").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    supernet = small_supernet()
    supernet.save("~/net")
    supernet.extract(supernet.space.center).save("~/net")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert s4ext.Supernet.load("~/net").space == supernet.space
    assert s4ext.Model.load("~/net").subnet == supernet.space.center

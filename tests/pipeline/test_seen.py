"""A supernet's file lists its images, so changed data never mixes the two sides."""

import json
import shutil

import pytest

import s4ext
from s4ext.data.split import Split
from tests.data.image_files import write_images

pytestmark = pytest.mark.filterwarnings("ignore:.*(held out|leaves out)")

CONFIG = """\
device: cpu
family: {name: vit, image_size: 8, patch_size: 4, head_dim: 4}
space: {embed_dim: [4, 8], depth: 1, num_heads: 1, mlp_ratio: 1}
budget: {params: 10k}
"""
# Batches of one leave no image out.
BRIEF = ["--set=train.epochs=1", "--set=train.batch_size=1"]
SCORING = [["evaluate", "--random=1"], ["search"]]


@pytest.fixture
def reads(command, monkeypatch):
    """Runs a command. Gives the images that it trained on or scored."""
    found, read = set(), Split.read

    def recording(self, indices):
        images, labels = read(self, indices)
        # Digests and statistics go through everything in slices of 1,024.
        if not (isinstance(indices, slice) and indices.stop == 1024):
            found.update(image.tobytes() for image in images.numpy())
        return images, labels

    def reads(*arguments):
        found.clear()
        status, _, err = command(*arguments)
        assert status == 0, err
        return set(found)

    monkeypatch.setattr(Split, "read", recording)
    return reads


def fill(folder, count, seed):
    write_images(folder, [f"{'ab'[i % 2]}/{seed}-{i}.png" for i in range(count)], seed)


@pytest.fixture
def first(reads, tmp_path):
    """What the supernet S, with a seed of its own, trained on and held out."""
    fill(tmp_path / "data", 60, seed=0)
    (tmp_path / "c.yaml").write_text(CONFIG)
    trained = reads("train", "c.yaml", "--data=data", "--seed=2", "--out=S", *BRIEF)
    val, test = (reads("evaluate", "S", "--random=1", f"--split={s}") for s in ("val", "test"))
    assert len(trained | val | test) == len(trained) + len(val) + len(test) == 60
    return trained, val, test


@pytest.mark.parametrize("start", ["c.yaml", "--start=S"])
def test_a_subnet_trained_alone_is_tested_on_none_that_it_saw(
    first, reads, command, tmp_path, start
):
    subnet = {"embed_dim": 8, "depth": 1, "num_heads": 1, "mlp_ratio": 1}
    (tmp_path / "s.json").write_text(json.dumps(subnet))
    shutil.copytree("data", "new")
    if start != "c.yaml":
        # What only the supernet trained on counts too.
        shutil.rmtree("new")
        fill(tmp_path / "new", 30, seed=1)
    own = ["--subnet=s.json", "--data=new", "--seed=2", "--set=retrain.epochs=1", "--out=M"]
    assert "no better than chance" in command("train", start, *own)[2]
    assert reads("evaluate", "M/model.safetensors", "--data=data") == first[2]


def test_further_training_keeps_both_sides_through_generations(first, reads, tmp_path):
    trained, val, test = first
    for start, out, seed in (("S", "T", 3), ("T", "U", 4)):
        fill(tmp_path / "data", 30, seed)
        now = reads("train", f"--start={start}", f"--out={out}", f"--seed={seed}", *BRIEF)
        assert now > trained and not now & (val | test)
        trained = now
        for name, *options in SCORING:
            scored = reads(name, out, *options, "--seed=9")
            assert scored >= val and not scored & (trained | test)
        val = scored


def test_images_that_leave_and_come_back_are_remembered(first, reads, tmp_path):
    trained, val, _ = first
    fill(tmp_path / "other", 20, seed=1)
    reads("train", "--start=S", "--out=T", "--data=other", "--seed=7", *BRIEF)
    (tmp_path / "alone").mkdir()
    shutil.copy("T/supernet.safetensors", "alone")
    assert reads("evaluate", "alone", "--random=1", "--data=data") == val
    assert reads("train", "--start=alone", "--out=U", "--data=data", *BRIEF) == trained


def test_folders_made_later_do_not_mix_the_sides(first, reads, command, tmp_path):
    trained, val, test = first
    for split in ("train", "val"):
        shutil.copytree("data", f"sorted/{split}")
    fill(tmp_path / "sorted/train", 20, seed=1)
    assert reads("evaluate", "S", "--random=1", "--data=sorted") == val | test
    now = reads("train", "--start=S", "--out=T", "--data=sorted", *BRIEF)
    assert now > trained and not now & (val | test)

    shutil.copytree("sorted/train", "again/val")
    shutil.rmtree("sorted/val")
    fill(tmp_path / "sorted/val", 6, seed=5)
    fill(tmp_path / "sorted/test", 6, seed=6)
    reads("train", "c.yaml", "--data=sorted", "--out=W", *BRIEF)
    status, _, err = command("evaluate", "W", "--random=1", "--data=again")
    assert status == 2 and "the supernet has trained on them" in " ".join(err.split())


@pytest.mark.filterwarnings("always:there is no record")
def test_python_training_is_recorded_and_a_supernet_with_no_record_is_warned_of(command, tmp_path):
    fill(tmp_path / "data", 60, seed=0)
    family = s4ext.ViT(image_size=8, patch_size=4, num_classes=2, head_dim=4)
    space = s4ext.SearchSpace(family, embed_dim=[4], depth=[1], num_heads=[1], mlp_ratio=[1])
    data = s4ext.load_data("data", seed=5)
    for name, images in {"known": data.train, "bare": data.train.read(slice(None))}.items():
        s4ext.train(supernet := s4ext.Supernet(space), images, epochs=1)
        supernet.save(name)
        _, out, err = command("evaluate", name, "--random=1", "--data=data", "--json")
        assert ("may have trained on" in " ".join(err.split())) == (name == "bare")
        assert name == "bare" or json.loads(out)["images"] == len(data.val)
    again = s4ext.load_data("data", seen=s4ext.Supernet.load("known").seen)
    assert set(again.val.identities) == set(data.val.identities)


def test_the_evaluator_refuses_a_split_of_another_seed(command, tmp_path):
    fill(tmp_path / "data", 100, 0)
    (tmp_path / "c.yaml").write_text(CONFIG)
    assert command("train", "c.yaml", "--data=data", "--out=first", BRIEF[0])[0] == 0
    supernet = s4ext.Supernet.load("first")
    evaluator, subnets = s4ext.Evaluator(supernet), [supernet.space.largest]
    evaluator.accuracy(subnets, s4ext.load_data("data").val)
    with pytest.raises(s4ext.S4Error, match="the supernet has trained on"):
        evaluator.accuracy(subnets, s4ext.load_data("data", seed=1).val)

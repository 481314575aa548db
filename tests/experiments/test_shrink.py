import itertools
import json
from types import SimpleNamespace

import pytest
import torch

import s4ext
from experiments.shrink import __main__ as command
from experiments.shrink.parts import CASES, PARTS, Case, Job
from tests.data.parquet_files import write_split
from tests.networks import random_images
from tests.pipeline.test_shrink import BRIEF
from tests.pretrained.originals import transformers_model

pytestmark = pytest.mark.filterwarnings("ignore::s4ext.S4Warning")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, demo = tmp_path_factory.mktemp("shrink"), s4ext.load_data("builtin:demo").val
    transformers_model().save_pretrained(folder / "model")
    images, labels = demo.images[:200, 0].numpy(), demo.labels[:200].tolist()
    write_split(folder / "all.parquet", images, labels, demo.class_names)
    splits = {"train": ("all.parquet", range(0, 200, 2)), "test": ("all.parquet", range(1, 200, 2))}
    case = Case(str(folder / "model"), 16, splits, 1, ((50, "--epochs 0"),))
    images = case.write_images(folder, folder / "data")
    return Job(case, images, folder / "out", 0, 50, BRIEF | {"epochs": 1})


def test_the_command_keeps_its_rows(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(CASES, "dino", job.case)
    settings = [f"{key}={json.dumps(value)}" for key, value in BRIEF.items()]
    for _ in range(2):
        command.main(job.images.parent, tmp_path, ["table"], ["dino"], overrides=settings)
    output, errors = capsys.readouterr()
    assert errors.count("seed 0") == 1 and output.count("| 50% | s4ext, --epochs 0 | 1 |") == 2
    ((original, *_, ours),) = json.loads((tmp_path / "table-dino.json").read_text()).values()
    assert ours["share"] == ours["accuracy"] / original["accuracy"] and ours["gigabytes"] > 0.1


def test_the_ablations_fit_the_budget(job):
    measure, arms = PARTS["ablations"]
    rows = {row["name"]: row for _, arm in arms(job.case) for row in measure(job, arm)}
    assert len(rows) == 7 and all(row["params"] <= 0.5 for row in rows.values())
    assert rows["guess"]["work"] < rows["S4"]["work"] / 5


def test_torch_pruning_starts_from_the_same_model_and_fits_the_budget(job):
    pruning = pytest.importorskip("experiments.shrink.pruning")
    original = s4ext.Pretrained(job.case.model).model()
    images = random_images(original.family, 2)
    torch.testing.assert_close(pruning.as_timm(original)(images), original(images))
    _, theirs = PARTS["pruning"][0](job, "Torch-Pruning")
    assert 0.35 < theirs["params"] <= 0.5
    assert len(theirs["trials"]) == len(pruning.SETTINGS) + len(pruning.RECIPES) - 1


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_branch_that_loses_all_its_heads_is_dropped_and_the_rest_trains(job, monkeypatch):
    pruning = pytest.importorskip("experiments.shrink.pruning")
    original = s4ext.Pretrained(job.case.model).model(class_names=list("abcdefghij"))
    data = s4ext.load_data(job.images, preprocessing=original.preprocessing)
    contest = pruning.Contest(original, data, True, True, 0)
    model = contest._pruned(pruning.Setting(False, False, False), 0.8)
    assert [block.attn.qkv.weight.numel() for block in model.blocks] == [0, 0]
    monkeypatch.setattr(pruning, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    tuned = contest._tuned(model, "muon", 1e-3, 3)
    assert all(each.isfinite().all() for each in tuned.parameters())
    assert not torch.equal(tuned.cls_token, model.cls_token)


def test_tables_give_means_and_spreads():
    rows = [{"budget": 50, "name": "a", "accuracy": own} for own in (0.4, 0.5, 0.6)]
    assert command.table(rows).endswith("| 50% | a | 3 | 50.0% ±10.0% |")

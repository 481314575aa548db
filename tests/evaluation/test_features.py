"""A frozen front end's features, and the sides that read them, are computed once."""

# ruff: noqa: F811

import copy
import gc
import shutil
import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import s4ext
from benchmarks.memory import peak_bytes
from s4ext.data.source import TensorSource
from s4ext.evaluation import plan as plan_module
from s4ext.evaluation.features import FeatureSource, keeping_features
from s4ext.evaluation.plan import StepTable
from s4ext.families.ladder import KeysAndValues
from tests.families.backbones import TOKENS, WIDTH, tiny_backbone
from tests.families.ladders import (  # noqa: F401
    CHOICES,
    backbone,
    backbone_images,
    labelled_pixels,
    small_ladder,
)
from tests.reference import assert_same_bits
from tests.targets import needs_gpu

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
FLOATS_AN_IMAGE = 3 * TOKENS * WIDTH


@pytest.fixture(scope="module")
def supernet(backbone):
    return small_ladder(backbone)


@pytest.fixture(scope="module")
def subnets(supernet):
    return supernet.space.sample(12, seed=0)


@pytest.fixture
def files(monkeypatch):
    opened, create = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: opened.append(create()) or opened[-1])
    return opened


@pytest.mark.parametrize("backend", ["native", "torch", "auto"])
def test_logits_are_the_supernets(supernet, subnets, backend):
    pixels, _ = labelled_pixels(5)
    logits = s4ext.Evaluator(supernet, torch.float32, backend).logits(subnets, pixels)
    expected = torch.stack([supernet(pixels, subnet) for subnet in subnets])
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_are_the_same_bits_whatever_else_is_in_the_call(supernet, subnets, dtype):
    pixels, _ = labelled_pixels(9)
    together = s4ext.Evaluator(supernet, dtype, "native").logits(subnets, pixels)
    alone = s4ext.Evaluator(supernet, dtype, "native", batch_size=2, share=False)
    assert_same_bits(alone.logits(subnets, pixels[[7, 2, 4]]), together[:, [7, 2, 4]])


def test_keys_and_values_are_computed_once_a_block(supernet, subnets, monkeypatch):
    computed, run = [], KeysAndValues.run
    monkeypatch.setattr(KeysAndValues, "run", lambda *a: computed.append(a[0]) or run(*a))
    s4ext.Evaluator(supernet, backend="torch").logits(subnets, labelled_pixels(2)[0])
    assert sorted((side.layer, side.width) for side in computed) == [(0, 40), (1, 40), (2, 40)]


def test_a_plan_counts_the_work_of_each_side_once(supernet):
    narrow, wide = pair = [s4ext.Subnet(embed_dim=w, depth=2, mlp_ratio=1) for w in (16, 40)]
    (plan,) = StepTable(supernet, pair).plans()
    saved = 2 * TOKENS * WIDTH * 2 * narrow.embed_dim
    assert plan.macs == supernet.family.count_macs([narrow, wide]).sum() - saved


def test_the_backbone_runs_once_for_several_plans(supernet, subnets, backbone_images, monkeypatch):
    evaluator, (pixels, _) = s4ext.Evaluator(supernet, backend="native"), labelled_pixels(4)
    expected = evaluator.logits(subnets, pixels)
    monkeypatch.setattr(plan_module, "_SUBNETS_PER_PLAN", 5)
    assert_same_bits(evaluator.logits(subnets, pixels), expected)
    assert sum(backbone_images) == 2 * 4


def test_a_scorer_runs_the_backbone_once_for_each_image(supernet, subnets, backbone_images):
    evaluator, data = s4ext.Evaluator(supernet, backend="native"), labelled_pixels(20)
    expected = evaluator.correct(subnets, data)
    assert 0 < expected.mean() < 1
    backbone_images.clear()
    scorer = evaluator.scorer(data)
    for chosen in ([19, 3, 3, 8], [], [8, 0, 19]):
        np.testing.assert_array_equal(scorer.correct(subnets, chosen), expected[:, chosen])
    assert sum(backbone_images) == 4
    np.testing.assert_array_equal(scorer(subnets), expected.mean(1))
    assert sum(backbone_images) == 20
    for outside in (-1, 20):
        with pytest.raises(s4ext.S4Error, match=f"index {outside} is out of range"):
            scorer.correct(subnets, [0, outside])


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=15)
@given(
    capacity=st.integers(0, 7),
    reads=st.lists(st.lists(st.integers(0, 5), max_size=7), max_size=5),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_features_come_back_unchanged_from_memory_and_disk(
    supernet, device, capacity, reads, dtype
):
    network, (pixels, labels) = copy.deepcopy(supernet).to(device), labelled_pixels(6)
    expected = network.first_input(pixels.to(device), dtype)
    limit = capacity * FLOATS_AN_IMAGE * dtype.itemsize
    source = FeatureSource(network, TensorSource(pixels, labels), dtype, limit)
    for chosen in [*(torch.tensor(each, dtype=torch.int64) for each in reads), slice(1, 9)]:
        features, own_labels = source.read(chosen)
        assert torch.equal(features, expected[chosen])
        assert torch.equal(own_labels.cpu(), labels[chosen])


def test_beyond_the_limit_features_go_to_a_file_that_ends_with_the_scorer(supernet, subnets, files):
    data, limit = labelled_pixels(600), (2 * torch.get_num_threads() + 1) << 20
    evaluator = s4ext.Evaluator(supernet, torch.float32, "native", memory_limit=limit)
    scorer = evaluator.scorer(data)
    # The profiler records every operator, so the backbone runs on few images under it.
    assert peak_bytes(partial(scorer.correct, subnets, range(30)), evaluator.device) <= limit
    assert not files
    expected = scorer(subnets)
    assert len(files) == 1
    np.testing.assert_array_equal(scorer(subnets), expected)
    del scorer
    gc.collect()
    assert files[0].closed


def test_what_a_small_disk_cannot_keep_is_computed_again(supernet, backbone_images, monkeypatch):
    (pixels, labels), row = labelled_pixels(6), 4 * FLOATS_AN_IMAGE
    expected = supernet.first_input(pixels, torch.float32)
    backbone_images.clear()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4 * row))
    source = FeatureSource(supernet, TensorSource(pixels, labels), torch.float32, row)
    with pytest.warns(s4ext.S4Warning, match="set TMPDIR"):
        source.read(slice(2, 6))
    for chosen in (torch.tensor([5, 0, 2, 0]), torch.tensor([4, 1, 3])):
        features, own_labels = source.read(chosen)
        assert torch.equal(features, expected[chosen])
        assert torch.equal(own_labels, labels[chosen])
    assert sum(backbone_images) == 4 + 2 + 1


def test_computing_ahead_stops_where_the_disk_does(supernet, backbone_images, monkeypatch):
    (pixels, labels), row = labelled_pixels(70), 4 * FLOATS_AN_IMAGE
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * 60 * row))
    with pytest.warns(s4ext.S4Warning, match="set TMPDIR"):
        source = FeatureSource(supernet, TensorSource(pixels, labels), torch.float32, 5 * row, True)
    chosen = torch.tensor([69, 0, 34, 35])
    features, _ = source.read(chosen)
    assert backbone_images == [32, 32, 1, 1]
    expected = supernet.first_input(pixels[chosen], torch.float32)
    torch.testing.assert_close(features, expected, rtol=0, atol=1e-4)


def test_a_scorer_follows_the_supernet(backbone, subnets, tmp_path):
    supernet, data = small_ladder(shutil.copytree(backbone, tmp_path / "own")), labelled_pixels(30)
    evaluator = s4ext.Evaluator(supernet, backend="native")
    scorer, seen = evaluator.scorer(data), []
    other = small_ladder(tiny_backbone(tmp_path / "own", seed=1))
    for change in (
        lambda: None,
        lambda: supernet.blocks.get_parameter("0.attn.kv.weight").data.neg_(),
        lambda: supernet.load_state_dict(other.state_dict()),
        lambda: setattr(supernet, "preprocessing", s4ext.Preprocessing(16, (0,) * 3, (9,) * 3)),
    ):
        change()
        marks = scorer.correct(subnets, range(30))
        np.testing.assert_array_equal(marks, evaluator.correct(subnets, data))
        seen.append(marks.tobytes())
    assert len(set(seen)) == 4


def test_kept_features_serve_later_supernets_that_are_no_deeper(backbone, backbone_images):
    source = TensorSource(*labelled_pixels(20))
    supernets = [small_ladder(backbone, CHOICES | {"depth": [depth]}) for depth in (2, 1, 3)]
    evaluators = [s4ext.Evaluator(supernet, backend="native") for supernet in supernets]
    cases = [(each, each.supernet.space.sample(6, seed=0)) for each in evaluators]
    expected = [evaluator.correct(subnets, source) for evaluator, subnets in cases]
    backbone_images.clear()
    with keeping_features():
        for (evaluator, subnets), marks, count in zip(cases, expected, (15, 20, 20), strict=True):
            found = evaluator.scorer(source).correct(subnets, range(count))
            np.testing.assert_array_equal(found, marks[:, :count])
    assert sum(backbone_images) == 15 + 5 + 20

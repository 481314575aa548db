"""The drivers on the real evaluator, and the benchmark that replays them from a cache."""

import numpy as np
import pytest
import torch

from benchmarks.drivers.comparison import Comparison
from benchmarks.drivers.marks import load_marks
from benchmarks.drivers.summary import summarise
from s4ext import Budget, Evaluator, SearchSpace, Supernet, ViT
from s4ext.data.source import TensorSource
from s4ext.search import accuracy_gradient, evolve


@pytest.fixture
def supernet():
    family = ViT(image_size=4, patch_size=2, head_dim=4, num_classes=3)
    space = SearchSpace(family, embed_dim=8, depth=[1, 2, 3], num_heads=[1, 2, 3], mlp_ratio=1)
    return scrambled(Supernet(space), seed=0)


@pytest.fixture
def images():
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (301, 3, 4, 4), generator=generator, dtype=torch.uint8)
    return TensorSource(pixels, torch.randint(3, (301,), generator=generator))


@torch.no_grad()
def scrambled(supernet, seed):
    """Weights large enough for subnets to disagree."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in supernet.parameters():
        parameter.normal_(std=0.5, generator=generator)
    return supernet


def test_a_replay_equals_a_run_on_the_evaluator(supernet, images, tmp_path):
    scorer = Evaluator(supernet, torch.float32, "native").scorer(images)
    marks = load_marks(supernet, images, torch.float32, tmp_path)
    gradient = accuracy_gradient(supernet.space, scorer)
    assert gradient == accuracy_gradient(supernet.space, marks) and gradient.gain["depth"]
    result = evolve(supernet.space, Budget(), scorer, 3, 10, parents=2)
    assert result == evolve(supernet.space, Budget(), marks, 3, 10, parents=2)
    assert any(generation.dropped for generation in result.generations)
    subnets = [candidate.subnet for candidate in result.history]
    assert [candidate.score for candidate in result.history] == scorer(subnets).tolist()


def test_the_cache_is_reused_until_the_weights_change(supernet, images, tmp_path, monkeypatch):
    def accuracies():
        return load_marks(supernet, images, torch.float32, tmp_path)(supernet.space.all_subnets())

    before = accuracies()
    with monkeypatch.context() as patch:
        patch.delattr(Evaluator, "correct")
        assert np.array_equal(accuracies(), before)
    scrambled(supernet, seed=1)
    assert not np.array_equal(accuracies(), before)


def test_the_benchmark_counts_work_and_refuses_a_stale_cache(supernet, images, tmp_path):
    marks = load_marks(supernet, images, torch.float32, tmp_path)
    comparison = Comparison(supernet, images, torch.float32, marks, timed_subnets=2)
    search = comparison.search(seed=0)
    unshared = supernet.family.count_macs(supernet.space.all_subnets()).sum() * len(images)
    assert search["ours"]["macs"] < search["baseline"]["macs"] == unshared

    search["ours"]["winner"]["score"] -= 0.003
    rows = {row.name: row for row in summarise([comparison.gradient(seed=0)], [search])}
    winner = rows["search: winner's accuracy, %"]
    assert winner.result == pytest.approx(0.3) and winner.met is False

    scrambled(supernet, seed=1)
    with pytest.raises(RuntimeError, match="the cache disagree"):
        comparison.search(seed=0)

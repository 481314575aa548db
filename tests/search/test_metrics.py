"""Each metric on a trained supernet and skewed classes, against logits scored one by one."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn.functional import cross_entropy

import s4ext
from s4ext.evaluation import scorer as scorer_module
from s4ext.evaluation.scorer import METRICS, Scorer
from s4ext.search import accuracy_gradient

SPACE = s4ext.SearchSpace(
    s4ext.ViT(image_size=8, patch_size=4, in_chans=1, num_classes=10, head_dim=4),
    embed_dim=[8, 12, 16],
    depth=[1, 2],
    num_heads=[1, 2, 3],
    mlp_ratio=[1, 2, 3],
)
SUBNETS = SPACE.all_subnets()
ROWS = {subnet: row for row, subnet in enumerate(SUBNETS)}


@pytest.fixture(scope="module")
def trained():
    """Class 9 has no images, and three others have a tenth of the rest's."""
    data = s4ext.load_data("builtin:demo")

    def shrunk(split):
        pixels = torch.nn.functional.adaptive_avg_pool2d(split.images.float(), 8)
        return pixels / 64 - 1, split.labels

    torch.manual_seed(0)
    supernet = s4ext.Supernet(SPACE)
    s4ext.train(supernet, shrunk(data.train), epochs=2, lr=1e-2)
    images, labels = shrunk(data.test)
    kept = (labels != 9) & ((labels % 3 != 0) | (torch.arange(len(labels)) % 10 == 0))
    return s4ext.Evaluator(supernet, torch.float32, "native"), (images[kept], labels[kept])


class Table(Scorer):
    """Looks its answers up, so that many searches take no time."""

    def __init__(self, tables, metric):
        self._correct, self._losses, self._labels = tables
        super().__init__(metric, len(self._labels), 10)

    @property
    def labels(self):
        return self._labels

    def measure(self, quantity, subnets, indices):
        table = self._correct if quantity == "correct" else self._losses
        return table[[ROWS[subnet] for subnet in subnets]][:, indices]


@pytest.fixture(scope="module")
def tables(trained):
    evaluator, data = trained
    return evaluator.correct(SUBNETS, data), evaluator.losses(SUBNETS, data), data[1].numpy()


def test_each_metric_equals_its_definition(trained, monkeypatch):
    evaluator, (images, labels) = trained
    subnets = SPACE.sample(4)
    logits = evaluator.logits(subnets, images).double()
    hits = (logits.argmax(-1) == labels).double()
    recalls = torch.stack([hits[:, labels == label].mean(1) for label in range(10)], 1).numpy()
    expected = {
        "accuracy": hits.mean(1),
        "balanced_accuracy": np.nanmean(recalls, axis=1),
        "loss": [-cross_entropy(own, labels) for own in logits],
    }
    monkeypatch.setattr(scorer_module, "_MOST_VALUES_AT_ONCE", 1001)
    for metric in METRICS:
        scorer = evaluator.scorer((images, labels), metric)
        assert_allclose(scorer(subnets), expected[metric], rtol=1e-6)
    found = evaluator.accuracy_by_class(subnets, (images, labels))
    assert_allclose(found.by_class, recalls)
    assert_allclose(found.accuracy, expected["accuracy"])
    assert found.baseline == max(labels.tolist().count(n) for n in range(10)) / len(labels)
    assert found.balanced_baseline == 1 / 9
    assert_allclose(evaluator.accuracy_by_class(subnets[0], (images, labels)).by_class, recalls[:1])
    with pytest.raises(s4ext.S4Error, match="'loss' or 'divergence', not 'f1'"):
        evaluator.scorer((images, labels), "f1")


@pytest.mark.parametrize("images", [[1] * 200, [950, 50], [300, 5, 5, 40]], ids=len)
def test_the_balanced_error_is_the_spread_over_other_images(images):
    rng, images = np.random.default_rng(0), np.array(images)
    draws = rng.binomial(images, rng.uniform(0.4, 0.8, len(images)), (4000, len(images)))
    found = s4ext.ClassAccuracy(draws, images)
    spread = found.balanced_accuracy.std()
    assert found.balanced_standard_error.mean() == pytest.approx(spread, rel=0.15)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("measure", ["params", "macs"])
def test_racing_keeps_the_front_that_scoring_everything_finds(tables, metric, measure):
    scorer, budget, stopped = Table(tables, metric), s4ext.Budget(**{measure: "1G"}), 0
    for seed in range(4):
        raced = s4ext.evolve(SPACE, budget, scorer, 5, 40, seed, parents=5)
        dropped = [subnet for generation in raced.generations for subnet in generation.dropped]
        subnets = [candidate.subnet for candidate in raced.history] + dropped
        scores, sizes = scorer(subnets), getattr(SPACE.family, f"count_{measure}")(subnets)
        assert [candidate.score for candidate in raced.history] == pytest.approx(
            scores[: len(raced.history)], abs=1e-12
        )
        for subnet, score, size in zip(subnets, scores, sizes, strict=True):
            is_beaten = ((sizes <= size) & (scores > score)) | ((sizes < size) & (scores == score))
            assert is_beaten.any() or subnet not in dropped
        stopped += len(dropped)
    assert stopped > 300


@pytest.mark.parametrize("metric", METRICS)
def test_the_gradient_and_the_survey_follow_the_metric(tables, metric):
    scorer = Table(tables, metric)
    whole = accuracy_gradient(SPACE, lambda subnets: scorer(subnets), samples=400)
    sliced = accuracy_gradient(SPACE, scorer, samples=400)
    on_all_images = accuracy_gradient(SPACE, scorer, samples=19)
    plain = accuracy_gradient(SPACE, lambda subnets: scorer(subnets), samples=19)
    assert on_all_images.gain == pytest.approx(plain.gain, abs=1e-9)
    for name, gain in sliced.gain.items():
        assert abs(gain - whole.gain[name]) < 2 * sliced.standard_error[name]

    gaps = []
    for seed in range(12):
        done = s4ext.explore(SPACE, s4ext.Budget(), lambda _: scorer, "s4", 1, 2, seed, survey=20)
        survey = done.iterations[0].survey
        gaps.append(survey.mean - scorer(survey.subnets).mean())
    assert survey.images == 200 and abs(np.mean(gaps)) < 0.03

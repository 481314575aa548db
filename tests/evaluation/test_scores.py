import pickle
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import s4ext
from tests.networks import CHOICES, random_images, small_supernet
from tests.targets import needs_gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def evaluator(request):
    return s4ext.Evaluator(small_supernet().to(request.param), backend="native", batch_size=16)


@pytest.fixture
def subnets(evaluator):
    return evaluator.supernet.space.sample(70, seed=0)


@pytest.fixture
def data(evaluator):
    labels = torch.randint(7, (37,), generator=torch.Generator().manual_seed(0))
    return random_images(evaluator.supernet.family, 37), labels


def test_every_score_follows_from_the_logits(evaluator, subnets, data):
    images, labels = data
    logits = evaluator.logits(subnets, images).cpu()
    hits = (logits.argmax(-1) == labels).numpy()
    top_3 = (logits.topk(3).indices == labels[:, None]).any(-1).numpy()
    losses = [F.cross_entropy(each, labels).item() for each in logits]
    assert 0 < hits.mean() < top_3.mean() < 1
    np.testing.assert_array_equal(evaluator.accuracy(subnets, data), hits.mean(1))
    np.testing.assert_array_equal(evaluator.accuracy(subnets, data, top_k=3), top_3.mean(1))
    np.testing.assert_allclose(evaluator.loss(subnets, data), losses, rtol=1e-5)
    np.testing.assert_array_equal(evaluator.correct(subnets, data), hits)

    chosen, scorer = [36, 2, 2, 17], evaluator.scorer(data)
    np.testing.assert_array_equal(evaluator.correct(subnets, data, chosen), hits[:, chosen])
    np.testing.assert_array_equal(scorer.correct(subnets, np.array(chosen)), hits[:, chosen])
    np.testing.assert_array_equal(scorer(subnets), hits.mean(1))
    assert scorer.num_images == 37


def test_divergence_is_the_kl_from_the_reference_and_needs_no_labels(evaluator, subnets, data):
    images, subnets, chosen = data[0], subnets[:6], [36, 2, 2, 17]
    logits = evaluator.logits(subnets, images).cpu()
    reference, logs = logits[0], logits.double().log_softmax(-1)
    expected = F.kl_div(logs, logs[0].expand_as(logs), reduction="none", log_target=True).sum(-1)
    found = evaluator.divergences(subnets, images, reference)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    assert not found[0].any()
    assert found[1:].all()

    means = found.mean(1, dtype=np.float64)
    # Labels of other classes than the network's are not read.
    for form in (images.numpy(), TensorDataset(images), (images, data[1] + 100)):
        np.testing.assert_allclose(evaluator.divergence(subnets, form, reference), means)
    some = evaluator.divergences(subnets, images, reference.numpy(), chosen)
    np.testing.assert_array_equal(some, found[:, chosen])
    scorer = pickle.loads(pickle.dumps(evaluator.scorer(images, "divergence", reference)))
    np.testing.assert_allclose(scorer(subnets), -means)
    np.testing.assert_array_equal(scorer.image_scores(subnets, chosen), -found[:, chosen])


def test_the_divergence_of_a_backbone_is_one_minus_the_cosine():
    supernet = small_supernet(CHOICES | {"embed_dim": 16}, outputs_features=True, num_classes=16)
    images, subnets = random_images(supernet.family, 5), supernet.space.sample(3)
    with torch.no_grad():
        features = torch.stack([supernet(images, subnet) for subnet in subnets]).double()
    unit = features / features.norm(dim=-1, keepdim=True)
    found = s4ext.Evaluator(supernet, torch.float32).divergences(subnets, images, 3 * features[0])
    np.testing.assert_allclose(found, 1 - (unit * unit[0]).sum(-1), atol=1e-5)
    assert found[1:].min() > 1e-3


def test_features_whose_sum_passes_float16_still_give_a_score():
    supernet = small_supernet(CHOICES | {"embed_dim": 16}, outputs_features=True, num_classes=16)
    supernet.state_dict()["norm.bias"].fill_(1000)
    images, evaluator = (
        random_images(supernet.family, 5),
        s4ext.Evaluator(supernet, torch.half, "torch"),
    )
    assert evaluator.divergence(supernet.space.largest, images, torch.ones(5, 16)) < 1e-3


def test_a_wrong_reference_is_refused(evaluator, subnets, data):
    reference = torch.zeros(37, 7)
    for wrong, message in [
        (None, "needs a reference"),
        (reference[:36], r"of shape \[37, 7\], not \[36, 7\]"),
        (reference / 0, "NaN"),
    ]:
        with pytest.raises(s4ext.S4Error, match=message):
            evaluator.divergence(subnets, data, wrong)
    with pytest.raises(s4ext.S4Error, match="index -1 is out of range"):
        evaluator.divergences(subnets, data, reference, [-1])
    with pytest.raises(s4ext.S4Error, match="reads no labels"):
        evaluator.scorer(data, "divergence", reference).accuracy(subnets)


def test_equal_logits_do_not_count_as_hits(evaluator, subnets, data):
    for parameter in evaluator.supernet.head.parameters():
        parameter.data.zero_()
    for k in (1, 3):
        assert (
            evaluator.accuracy(subnets[:1], data, top_k=k) == (data[1] < k).double().mean().item()
        )


def test_any_container_gives_the_same_accuracy(evaluator, subnets, data):
    expected, dataset = evaluator.accuracy(subnets[:5], data), TensorDataset(*data)
    arrays = tuple(part.numpy() for part in data)
    for container in (dataset, DataLoader(dataset, batch_size=5, shuffle=True), arrays):
        np.testing.assert_array_equal(evaluator.accuracy(subnets[:5], container), expected)


def test_nothing_to_do_gives_empty_results(evaluator, subnets, data):
    assert evaluator.accuracy([], data).shape == (0,)
    assert evaluator.correct(subnets, data, []).shape == (70, 0)
    assert evaluator.logits(subnets, data[0][:0]).shape == (70, 0, 7)


def test_each_call_reads_the_current_weights(evaluator, subnets, data):
    supernet, images = evaluator.supernet, data[0]
    before = evaluator.logits(subnets[:3], images)
    with evaluator.frozen():
        assert torch.equal(evaluator.logits(subnets[:3], images), before)
    for parameter in supernet.parameters():
        parameter.data.mul_(1.1)
    fresh = s4ext.Evaluator(supernet, backend="native").logits(subnets[:3], images)
    assert not torch.equal(fresh, before)
    assert torch.equal(evaluator.logits(subnets[:3], images), fresh)


def test_frozen_blocks_may_end_in_any_order(evaluator, subnets, data):
    first, second = ExitStack(), ExitStack()
    for block in (first, second):
        block.enter_context(evaluator.frozen())
    evaluator.logits(subnets[:3], data[0])
    first.close()
    second.close()
    evaluator.supernet.head.weight.data.neg_()
    fresh = s4ext.Evaluator(evaluator.supernet, backend="native").logits(subnets[:3], data[0])
    assert torch.equal(evaluator.logits(subnets[:3], data[0]), fresh)


def test_frozen_packs_each_weight_once(evaluator, subnets, data, monkeypatch):
    kernels, packed = evaluator._backend.operators(1), []
    prepare = kernels.prepare
    monkeypatch.setattr(kernels, "prepare", lambda weight: packed.append(1) or prepare(weight))
    with evaluator.frozen():
        evaluator.accuracy(subnets, data)
        evaluator.accuracy(subnets, data)
    assert len(packed) == 2 + 4 * 3


def test_autocast_and_training_mode_change_nothing(evaluator, subnets, data):
    expected = evaluator.logits(subnets[:3], data[0])
    evaluator.supernet.train()
    with torch.autocast(evaluator.device.type):
        assert torch.equal(evaluator.logits(subnets[:3], data[0]), expected)


@pytest.mark.parametrize("label", [7, -1])
def test_a_label_out_of_range_is_named(evaluator, subnets, data, label):
    data[1][30] = label
    for container in (data, TensorDataset(*data), s4ext.data.source.TensorSource(*data)):
        with pytest.raises(s4ext.S4Error, match=f"label {label} "):
            evaluator.loss(subnets[:1], container)


@pytest.mark.parametrize(
    ("indices", "message"),
    [([37], "37"), ([-1], "-1"), ([0.5], "float"), ([True], "bool"), ([[1], [1, 2]], "whole")],
)
def test_wrong_indices_are_named(evaluator, subnets, data, indices, message):
    with pytest.raises(s4ext.S4Error, match=message):
        evaluator.correct(subnets, data, indices)


def test_logits_that_are_not_finite_give_no_score(evaluator, subnets, data):
    data[0][20, 0, 0, 0] = torch.nan
    with pytest.raises(s4ext.S4Error, match="not finite"):
        evaluator.accuracy(subnets[:2], data)


@pytest.mark.parametrize("top_k", [7, 8, 2**63, 10**30])
def test_every_label_is_among_all_classes(evaluator, subnets, data, top_k):
    assert evaluator.accuracy(subnets[:2], data, top_k=top_k).tolist() == [1, 1]


def test_arrays_of_any_layout_give_the_same_logits(evaluator, subnets, data):
    array = data[0].numpy()
    expected = evaluator.logits(subnets[:2], data[0])
    mirrored, read_only = array[..., ::-1].copy(), np.broadcast_to(array, array.shape)
    for same in (mirrored[..., ::-1], array.astype(">f4"), read_only):
        assert torch.equal(evaluator.logits(subnets[:2], same), expected)
        scores = evaluator.loss(subnets[:2], (same, data[1]))
        assert scores.tolist() == evaluator.loss(subnets[:2], data).tolist()


def test_wrong_subnets_and_images_are_named(evaluator, subnets, data):
    with pytest.raises(s4ext.S4Error, match="not SearchSpace"):
        evaluator.accuracy(evaluator.supernet.space, data)
    with pytest.raises(s4ext.S4Error, match="images must be numeric"):
        evaluator.logits(subnets, data[0].numpy().astype(object))
    with pytest.raises(s4ext.S4Error, match="0 images"):
        evaluator.accuracy(subnets, s4ext.data.source.TensorSource(data[0][:0], data[1][:0]))


def test_a_temperature_softens_both_sides_of_a_divergence(evaluator, subnets, data):
    reference = 5 * torch.randn(37, 7, generator=torch.Generator().manual_seed(1))
    ours = (evaluator.logits(subnets, data[0]).cpu().double() / 3).log_softmax(-1)
    theirs = (reference.double() / 3).softmax(-1)
    expected = [F.kl_div(each, theirs, reduction="batchmean").item() for each in ours]
    scorer = evaluator.scorer(data[0], "divergence", reference, temperature=3)
    np.testing.assert_allclose(-scorer(subnets), expected, rtol=1e-5)
    for wrong in (0, float("nan"), "2"):
        with pytest.raises(s4ext.S4Error, match="temperature"):
            evaluator.scorer(data[0], "divergence", reference, wrong)

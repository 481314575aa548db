import pytest
import torch
import torch.nn.functional as F

import s4ext
from s4ext.data import as_source
from s4ext.shrinking import heads
from tests.networks import random_images
from tests.pretrained.originals import timm_vit, transformers_model


def test_leave_one_out_equals_fitting_without_each_image():
    torch.manual_seed(0)
    x, y = torch.randn(12, 5).double() + 3, torch.randn(12, 2).double()
    scale = (x - x.mean(0)).square().sum() / 5

    def fit(rows, ridge):
        own, aim = x[rows] - x[rows].mean(0), y[rows] - y[rows].mean(0)
        weight = torch.linalg.solve(own.T @ own + ridge * scale * torch.eye(5), own.T @ aim)
        return (x - x[rows].mean(0)) @ weight + y[rows].mean(0)

    for ridge, (weight, bias, left_out) in zip(heads._RIDGES, heads._ridges(x, y), strict=True):
        expected = torch.stack([fit(torch.arange(12) != i, ridge)[i] for i in range(12)])
        torch.testing.assert_close(left_out, expected.float(), atol=1e-4, rtol=1e-4)
        outputs = F.linear(x.float(), weight, bias)
        torch.testing.assert_close(outputs, fit(slice(None), ridge).float(), atol=1e-4, rtol=1e-4)


def test_a_new_heads_confidence_is_its_accuracy_on_other_images():
    model = s4ext.Pretrained(timm_vit()).model()
    torch.manual_seed(0)
    labels = torch.arange(6000) % 5
    features = 0.3 * torch.randn(5, 32)[labels] + torch.randn(6000, 32)
    heads.fit_to_labels(model.head, features[:500], labels[:500])
    logits = F.linear(features[500:], model.head.weight, model.head.bias)
    confidence, guess = logits.softmax(1).max(1)
    accuracy = (guess == labels[500:]).float().mean()
    assert 0.5 < accuracy < 0.9 and abs(confidence.mean() - accuracy) < 0.04


@pytest.mark.parametrize("name", ["ViT", "Dinov2"])
def test_a_spoilt_head_is_found_again_from_its_outputs(name):
    model = s4ext.Pretrained(transformers_model(f"{name}ForImageClassification")).model()
    images = random_images(model.family, 300)
    expected = model(images).detach()
    model.head.weight.data.normal_()
    features = heads.features_of(model, as_source(images[:250], labelled=False), torch.float32)
    heads.fit_to_outputs(model.head, features, expected[:250])
    assert (model(images[250:]) - expected[250:]).std() < 0.1 * expected.std(0).mean()

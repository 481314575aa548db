import numpy as np
import pytest
import torch

from s4ext.refitting.moments import Moments, TokenSampler
from tests.refitting.models import original


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("columns", [1, 7, 192, 401])
def test_moments_are_numpys_even_far_from_zero(columns, dtype, tolerance):
    generator = torch.Generator().manual_seed(columns)
    rows = torch.randn(90, 5, columns, generator=generator) + 1000
    weights = torch.rand(90, 5, generator=generator) + 0.01
    moments = Moments(dtype)
    for batch in zip(rows.split(37), weights.split(37), strict=True):
        moments.add(*batch)
    mean, covariance = moments.result()
    rows, weights = rows.flatten(0, 1).double().numpy(), weights.flatten().double().numpy()
    np.testing.assert_allclose(mean, np.average(rows, 0, weights), rtol=0, atol=tolerance)
    expected = np.cov(rows.T, aweights=weights, ddof=0)
    np.testing.assert_allclose(covariance, expected, rtol=0, atol=tolerance)


def test_a_singular_covariance_in_bfloat16_has_no_negative_direction():
    generator, moments = torch.Generator().manual_seed(0), Moments(torch.bfloat16)
    rows = torch.randn(300, 4, generator=generator) @ torch.randn(4, 64, generator=generator)
    moments.add(rows, torch.ones(1))
    eigenvalues = torch.linalg.eigvalsh(moments.result()[1])
    assert eigenvalues[0] > -1e-6 * eigenvalues[-1]


@pytest.mark.parametrize(("kind", "tokens"), [("dinov2", 12), ("dinov2", 500), ("mae", 500)])
def test_a_sample_has_the_learned_tokens_and_shares_that_add_up(kind, tokens):
    model = original(kind)
    x, prefix = torch.arange(tokens).view(1, -1, 1), model.family.prefix_tokens
    sample = TokenSampler(model, model.steps(model.subnet), seed=0)(2, x)
    places = sample(x).flatten().tolist()
    assert places[:prefix] == list(range(prefix)) and places == sorted(set(places))
    assert len(places) == len(sample.shares) < 500
    assert sample.shares.min() > 0 and sample.shares.sum() == pytest.approx(1)

"""Refitted layers against least squares on the data itself, in float64."""

import pytest
import torch
import torch.nn.functional as F

from s4ext.steps.refit import Reader, Writer
from tests.reference import assert_same_bits


def random(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def layer_on(inputs, *outputs):
    covariance = inputs.T.cov(correction=0)
    return {
        "a.weight": random(*outputs, inputs.shape[1], seed=1),
        "a.bias": random(outputs[0], seed=2),
        "a.mean": inputs.mean(0),
        "a.covariance": covariance,
        "a.factor": torch.linalg.cholesky_ex(covariance).L,
    }


def least_squares(inputs, targets):
    """The best predictions of the targets from the inputs and a constant."""
    inputs = F.pad(inputs, (0, 1), value=1)
    return inputs @ torch.linalg.lstsq(inputs, targets, rcond=1e-6, driver="gelsd").solution


def hidden_layer():
    return F.gelu(random(500, 6) @ random(6, 20, seed=3))


def stream():
    """With channels that depend on each other, and whose variance falls."""
    return (random(4000, 24) @ random(24, 24, seed=3) + 2) * torch.linspace(1, 0.2, 24)


def norm(x):
    return F.layer_norm(x, x.shape[-1:], eps=0)


@pytest.mark.parametrize("kept", [0, 1, 7, 19])
def test_a_writer_is_the_least_squares_fit_on_its_first_inputs(kept):
    inputs = hidden_layer()
    layer = layer_on(inputs, 5)
    expected = least_squares(inputs[:, :kept], F.linear(inputs, layer["a.weight"], layer["a.bias"]))
    refitted = F.linear(inputs[:, :kept], *Writer("a", kept)(layer.get))
    torch.testing.assert_close(refitted, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("outputs", [(5,), (5, 2)])
@pytest.mark.parametrize("width", [2, 12, 20])
def test_a_reader_is_the_least_squares_fit_on_the_rescaled_first_channels(width, outputs):
    whole = norm(stream())
    layer = layer_on(whole, *outputs)
    first = whole[:, :width] - whole[:, :width].mean(1, keepdim=True)
    first /= first.square().mean().sqrt()
    vectors = len(outputs)
    targets = F.linear(whole.repeat(1, vectors), layer["a.weight"].flatten(1), layer["a.bias"])
    refitted = F.linear(first.repeat(1, vectors), *Reader("a", width)(layer.get))
    # What differs is the ridge.
    assert (refitted - least_squares(first, targets)).norm() < 5e-3 * targets.norm()


def test_a_reader_after_a_real_narrow_norm_is_near_the_best_and_beats_the_slice():
    whole, narrow = norm(stream()), norm(stream()[:, :16])
    layer = layer_on(whole, 5)
    weight, bias = layer["a.weight"], layer["a.bias"]
    targets = F.linear(whole, weight, bias)
    best, refitted, sliced = (
        F.mse_loss(outputs, targets)
        for outputs in (
            least_squares(narrow, targets),
            F.linear(narrow, *Reader("a", 16)(layer.get)),
            F.linear(narrow, weight[:, :16], bias),
        )
    )
    assert refitted < 1.05 * best < 0.7 * sliced


def test_a_reader_of_a_constant_keeps_its_output():
    whole = norm(stream()[:1]).expand(3, -1)
    layer = layer_on(whole, 5)
    refitted = F.linear(norm(whole[:, :9]), *Reader("a", 9)(layer.get))
    torch.testing.assert_close(refitted, F.linear(whole, layer["a.weight"], layer["a.bias"]))


@pytest.mark.parametrize(("kind", "inputs"), [(Writer, hidden_layer()), (Reader, norm(stream()))])
def test_whole_layers_are_untouched_and_autocast_changes_no_solve(kind, inputs):
    layer = {name: value.float() for name, value in layer_on(inputs, 5).items()}
    whole, plain = kind("a", inputs.shape[1])(layer.get), kind("a", 9)(layer.get)
    assert whole.weight is layer["a.weight"]
    assert whole.bias is layer["a.bias"]
    with torch.autocast("cpu", torch.bfloat16):
        for autocast, expected in zip(kind("a", 9)(layer.get), plain, strict=True):
            assert_same_bits(autocast, expected)

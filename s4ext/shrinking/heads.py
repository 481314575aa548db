"""A model's last layer in closed form: ridge regression, with the ridge chosen by leave-one-out."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from s4ext.data.source import ImageSource
from s4ext.errors import S4Error
from s4ext.refitting.runner import Runner, batch_size
from s4ext.refitting.supernet import OnStep, ignore_steps
from s4ext.steps.head import Head
from s4ext.supernet import Model

# As shares of the mean eigenvalue of the features' Gram matrix.
_RIDGES = [10 ** (power / 2) for power in range(-8, 4)]
_LOG_SCALES, _BISECTIONS = (-3.0, 9.0), 12


@torch.no_grad()
def features_of(
    model: Model, images: ImageSource, dtype: torch.dtype, on_step: OnStep = ignore_steps
) -> Tensor:
    """[images, inputs]: what the model's last layer reads."""
    steps, runner = model.steps(model.subnet), Runner(model, dtype)
    head, size, parts = steps[-1], batch_size(steps), []
    assert isinstance(head, Head)
    for start in range(0, len(images), size):
        pixels = images.read(slice(start, start + size))[0].to(next(model.parameters()).device)
        x = model.to_input(pixels, torch.float32)
        for step in steps[:-1]:
            x = runner.run(step, x)
        parts.append(head.normed(runner.plain, x).flatten(1))
        on_step(start + len(pixels), len(images))
    if not (features := torch.cat(parts)).isfinite().all():
        raise S4Error("the pretrained model gives NaN or infinity on these images")
    return features


def fit_to_labels(head: nn.Module, features: Tensor, labels: Tensor) -> None:
    """The head is scaled so that its probabilities are calibrated on the images left out."""
    labels, best = labels.to(features.device), None
    targets = F.one_hot(labels, len(head.get_parameter("bias"))).float()
    # Without it, classes that never mix would make the scale infinite.
    smoothed = targets.lerp(targets.new_tensor(1 / targets.shape[1]), 1 / (len(labels) + 2))
    for weight, bias, left_out in _ridges(features, targets):
        scale = _calibration(left_out, smoothed)
        loss = float(F.cross_entropy(scale * left_out, smoothed))
        if best is None or loss < best[0]:
            best = loss, scale * weight, scale * bias
    assert best
    _set(head, *best[1:])


def fit_to_outputs(head: nn.Module, features: Tensor, outputs: Tensor) -> None:
    """Regresses either the outputs themselves, or what the present head lacks of them."""
    own, outputs, best = head.state_dict(), outputs.to(features.device), None
    for share in (0, 1):
        prior, shift = share * own["weight"].flatten(1), share * own["bias"]
        lack = outputs - F.linear(features.float(), prior, shift)
        for weight, bias, left_out in _ridges(features, lack):
            loss = float(F.mse_loss(left_out, lack))
            if best is None or loss < best[0]:
                best = loss, prior + weight, shift + bias
    assert best
    _set(head, *best[1:])


def _ridges(features: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each ridge: the weight, the bias, and each image's outputs had it been left out."""
    x, y = features.double(), targets.double()
    x_mean, y_mean = x.mean(0), y.mean(0)
    x, y = x - x_mean, y - y_mean
    values, vectors = torch.linalg.eigh(x.T @ x)
    x = x @ vectors
    cross, squares = x.T @ y, x.square()
    for ridge in _RIDGES:
        inverse = 1 / (values.clamp(min=0) + ridge * values.mean().clamp(min=1e-12))
        solution, leverage = inverse[:, None] * cross, squares @ inverse + 1 / len(x)
        left_out = targets - (y - x @ solution) / (1 - leverage[:, None])
        weight = (vectors @ solution).T
        yield weight.float(), (y_mean - weight @ x_mean).float(), left_out.float()


def _calibration(logits: Tensor, targets: Tensor) -> float:
    """The scale with the least cross-entropy, which is convex in it."""
    low, high = logits.new_tensor(_LOG_SCALES).exp().tolist()
    for _ in range(_BISECTIONS):
        scale = (low * high) ** 0.5
        is_rising = (((scale * logits).softmax(1) - targets) * logits).sum() > 0
        low, high = (low, scale) if is_rising else (scale, high)
    return float(scale)


def _set(head: nn.Module, weight: Tensor, bias: Tensor) -> None:
    own = head.state_dict()
    own["weight"].copy_(weight.reshape(own["weight"].shape))
    own["bias"].copy_(bias)

"""Changes of basis that leave a model's function as it is, and make its slices good ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def fold_norm(tensors: Tensors, norm: str, reader: str) -> None:
    """Move a norm's scale and bias into the layer that reads it."""
    weight, bias = tensors[f"{reader}.weight"], tensors[f"{reader}.bias"]
    scale, shift = tensors[f"{norm}.weight"], tensors[f"{norm}.bias"]
    tensors[f"{reader}.bias"] = bias + (weight @ shift).reshape(len(bias), -1).sum(1)
    tensors[f"{reader}.weight"] = weight * scale
    tensors[f"{norm}.weight"] = torch.ones_like(scale)
    tensors[f"{norm}.bias"] = torch.zeros_like(shift)


def principal_rotation(normed: Iterable[tuple[Tensor, Tensor]], head: Tensor) -> Tensor:
    """From the normed stream's means and covariances, a rotation that commutes with norms.

    After it the first w channels, less their mean, hold the first w - 1 principal components. So a
    narrower model is a plain slice, and its layer norms are ordinary ones.

    What the weight of the `head` reads counts as much as all of the stream. It tells of every
    class, of which the images may show few.
    """
    second = torch.stack([covariance + mean[:, None] * mean for mean, covariance in normed]).sum(0)
    rows = head.flatten(0, -2).to(second)
    second += rows.T @ rows * (second.trace() / rows.square().sum().clamp(min=1e-30))
    contrasts = _helmert(len(second)).to(second)
    components = torch.linalg.eigh(contrasts @ second @ contrasts.T).eigenvectors.flip(1)
    return contrasts.T @ components.T @ contrasts + 1 / len(second)


def _helmert(width: int) -> Tensor:
    """Orthonormal rows that sum to zero, of which row k touches only the first k + 2 channels."""
    counts = torch.arange(1, width, dtype=torch.float64)
    rows = torch.ones(width - 1, width, dtype=torch.float64).tril()
    rows.diagonal(1).copy_(-counts)
    return rows / (counts * (counts + 1)).sqrt()[:, None]


def rotate(tensors: Tensors, axes: Mapping[str, int], rotation: Tensor) -> None:
    """Apply the rotation along these tensors' axes."""
    for name, axis in axes.items():
        turned = tensors[name].movedim(axis, -1) @ rotation.T.to(tensors[name])
        tensors[name] = turned.movedim(-1, axis).contiguous()

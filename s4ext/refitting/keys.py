"""Gives each head's queries and keys the basis whose first channels hold most of their product.

Only that product matters, so no output changes. At equal size, thinner keys in every head cost a
ViT several times less than fewer heads do.
"""

from __future__ import annotations

import torch
from torch import Tensor

from s4ext.refitting.stream import Tensors

# Shares of a mean variance. The first is for directions that the images happened not to take.
_UNSEEN, _SINGULAR = 0.02, 1e-6


def order_keys(
    tensors: Tensors, layer: str, head_dim: int, mean: Tensor, covariance: Tensor
) -> None:
    """For a `layer` with rows of [head, q/k/v, channel], whose inputs have these moments."""
    weight, bias = tensors[f"{layer}.weight"], tensors[f"{layer}.bias"]
    rows = torch.cat([weight, bias[:, None]], 1).double().unflatten(0, (-1, 3, head_dim))
    q, k, v = rows.unbind(1)
    covariance = _damped(covariance, _UNSEEN)
    queries, keys = (each[..., :-1] @ covariance @ each[..., :-1].mT for each in (q, k))
    # The softmax removes what all keys have in common, but not what all queries have.
    usual = q[..., :-1] @ mean[:, None] + q[..., -1:]
    of_q, of_k = (
        torch.linalg.cholesky(_damped(each, _SINGULAR))
        for each in (queries + usual * usual.mT, keys)
    )
    left, values, right = torch.linalg.svd(of_q.mT @ of_k)
    scales = values.rsqrt()[..., None]
    q, k = scales * right @ of_k.mT @ q, scales * left.mT @ of_q.mT @ k
    rows = torch.stack([q, k, v], 1).flatten(0, 2).to(weight.dtype)
    tensors[f"{layer}.weight"] = rows[:, :-1].contiguous()
    tensors[f"{layer}.bias"] = rows[:, -1].contiguous()


def _damped(matrix: Tensor, share: float) -> Tensor:
    typical = matrix.diagonal(dim1=-2, dim2=-1).mean(-1).clamp(min=1e-6)
    return matrix + share * typical[..., None, None] * torch.eye(matrix.shape[-1]).to(matrix)

"""Moves the size of a layer's outlier inputs into its weights, before both are rounded to int8.

It reads the weights alone, so no image or subnet changes another's logits. It adds nothing up,
since PyTorch's sums round by the thread count.
"""

from __future__ import annotations

import torch
from torch import Tensor

# Below these shares of the typical channel and of the largest, a size says little.
_OF_THE_MEDIAN, _OF_THE_LARGEST = 1 / 4, 1e-3


def smoothing(weight: Tensor, input_squares: Tensor) -> Tensor:
    """What divides each input and multiplies its column, to leave both with the same size.

    `input_squares` is each input's mean square, up to a common factor.
    """
    weight = weight.detach()
    columns = torch.maximum(weight.amax(0), -weight.amin(0)).float()
    inputs = input_squares.detach()[: len(columns)].float().sqrt()
    balanced = (_floored(inputs) / _floored(columns)).sqrt()
    # Zeros have no size. What is not finite shows in the logits, as it does in a float type.
    return torch.where(balanced.isfinite() & (balanced > 0), balanced, 1)


def _floored(sizes: Tensor) -> Tensor:
    floor = torch.maximum(_OF_THE_MEDIAN * sizes.median(), _OF_THE_LARGEST * sizes.max())
    return torch.maximum(sizes, floor)

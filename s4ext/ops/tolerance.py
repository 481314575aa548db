"""FlashAttention's rule for how far a kernel may be from the exact result."""

from __future__ import annotations

import torch
from torch import Tensor

_FP32_SLACK = 1e-5


def largest_error(result: Tensor, exact: Tensor) -> float:
    return (result.double() - exact).abs().max().item()


def allowed_error(pytorch_result: Tensor, exact: Tensor, dtype: torch.dtype) -> float:
    """Twice PyTorch's error in `dtype`, plus one rounding of the largest output."""
    rounding = _FP32_SLACK if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    return 2 * largest_error(pytorch_result, exact) + rounding * exact.abs().max().item()

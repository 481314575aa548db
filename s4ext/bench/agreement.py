"""Whether a side's logits are right, which is checked before it is timed."""

from __future__ import annotations

import torch
from torch import Tensor

from s4ext.ops.tolerance import allowed_error, largest_error

# On ViT-S, int8 gives 0.03, a missing block 0.3, and another image's logits 0.7.
INT8_ERROR = 0.1


def relative_error(logits: Tensor, exact: Tensor) -> float:
    return float((logits.double() - exact).norm() / exact.norm())


def disagreement(logits: Tensor, pytorch: Tensor, exact: Tensor, dtype: torch.dtype) -> str | None:
    """A float type follows the tolerance rule, given PyTorch's result in it and in float64."""
    if dtype == torch.int8:
        error, allowed = relative_error(logits, exact), INT8_ERROR
    else:
        error, allowed = largest_error(logits, exact), allowed_error(pytorch, exact, dtype)
    return None if error <= allowed else f"the error is {error:.3g}, and {allowed:.3g} is allowed"

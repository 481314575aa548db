"""Keeps the memory that one training step frees for the next."""

from __future__ import annotations

import torch

_UNDER_GLIBCS_LIMIT = 31 << 20


def reuse_freed_memory() -> None:
    """glibc hands memory back to the system beyond twice the largest block that it has freed.

    A small model would then spend up to a quarter of each step on faulting the same pages in again.
    So this frees a block of the largest size that counts. It touches no page and sets no option.
    """
    torch.empty(_UNDER_GLIBCS_LIMIT, dtype=torch.uint8, device="cpu")

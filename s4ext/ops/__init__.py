"""Linear layers, MLPs and attention on slices of a caller's weights."""

from s4ext.ops.library import build_info

__all__ = ["build_info"]

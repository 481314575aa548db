"""Linear layers, MLPs and attention on slices of a caller's weights."""

from s4ext.ops.library import build_info
from s4ext.ops.sliced import sliced_attention, sliced_linear, sliced_mlp

__all__ = ["build_info", "sliced_attention", "sliced_linear", "sliced_mlp"]

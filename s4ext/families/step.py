"""The public names for writing a family's own steps."""

from s4ext.steps.step import Branch, Step, layer_shapes

__all__ = ["Branch", "Step", "layer_shapes"]

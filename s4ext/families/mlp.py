"""The MLP step, for a family of your own."""

from s4ext.steps.mlp import Mlp

__all__ = ["Mlp"]

"""Training of supernets and plain models."""

from s4ext.training.trainer import Epoch, train

__all__ = ["Epoch", "train"]

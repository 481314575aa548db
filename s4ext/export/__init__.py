"""Writes a model in the formats that other programs run."""

from s4ext.export.folder import export_model

__all__ = ["export_model"]

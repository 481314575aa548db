"""Labelled images: reading them from files, and wrapping what callers already hold."""

from s4ext.data.load import load_data
from s4ext.data.source import ImageSource, as_source, check_labels
from s4ext.data.splits import Data

__all__ = ["Data", "ImageSource", "as_source", "check_labels", "load_data"]

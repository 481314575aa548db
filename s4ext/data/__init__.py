"""Images: reading them from files, and wrapping what callers already hold."""

from s4ext.data.load import load_data
from s4ext.data.source import ImageSource
from s4ext.data.splits import Data
from s4ext.data.wrapping import as_source

__all__ = ["Data", "ImageSource", "as_source", "load_data"]

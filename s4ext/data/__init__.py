"""Labelled images: reading them from files, and wrapping what callers already hold."""

from s4ext.data.source import ImageSource, as_source, check_labels

__all__ = ["ImageSource", "as_source", "check_labels"]

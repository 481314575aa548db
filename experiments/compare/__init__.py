"""Compares S4 with its baselines, and its settings with each other. See docs/results.md."""

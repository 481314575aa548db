"""Repeats the figures of docs/shrink.md: `python -m experiments.shrink FOLDER`."""

"""Everything that needs a GPU, within a time limit and with no network. See docs/gpu-checks.md."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

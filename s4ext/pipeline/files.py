"""The names in a run's folder, and what its stored formats share."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from s4ext.errors import S4Error, check_format
from s4ext.writing import replacing

CONFIG = "config.yaml"
JOURNAL = "journal.jsonl"
RESULT = "result.json"
TRAINING = "training.json"
MODEL = "model.safetensors"
SUPERNET = "supernets/{number}/supernet.safetensors"
CHECKPOINT = "checkpoint.safetensors"
SEEN = "seen.safetensors"
LOCK = ".s4ext.lock"

RESULT_FORMAT = 1
TRAINING_FORMAT = 2


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        # A path in the text need not be UTF-8.
        unfinished.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_result(folder: Path) -> dict[str, Any] | None:
    """None unless a run has finished there."""
    path = folder / RESULT
    if not path.exists():
        return None
    try:
        result = json.loads(path.read_bytes())
        found = int(result["format"])
    except (ValueError, KeyError, TypeError):
        raise S4Error(f"{path} is damaged: delete it, and the run writes it again") from None
    check_format(path, found, RESULT_FORMAT)
    return result

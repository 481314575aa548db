"""The names in a run's folder, and its JSON files."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from s4ext.errors import S4Error, check_format
from s4ext.writing import replacing

CONFIG = "config.yaml"
JOURNAL = "journal.jsonl"
RESULT = "result.json"
TRAINING = "training.json"
MODEL = "model.safetensors"
RETRAINED = f"retrained/{MODEL}"
SUPERNET = "supernet.safetensors"
NTH_SUPERNET = f"supernets/{{}}/{SUPERNET}"
CHECKPOINT = "checkpoint.safetensors"
SEEN = "seen.safetensors"
STORE = "store"
EARLIER = "earlier"
LOCK = ".s4ext.lock"

JOURNAL_FORMAT = 3
RESULT_FORMAT = 1
TRAINING_FORMAT = 2
DEFAULTS = 2
"""Which defaults a folder began with. A header that does not say is from before Muon."""

STAGES = ("load_data", "train_supernets", "explore", "search", "retrain", "test")
"""Those that a run's timings name."""

Record = dict[str, Any]


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        try:
            # A path in the text need not be UTF-8.
            unfinished.write_text(text, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror}") from None


def link(source: Path, path: Path) -> None:
    """Give a file a second name, or copy it where the disk has no hard links."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as unfinished:
        unfinished.unlink()
        try:
            os.link(source, unfinished)
        except OSError:
            shutil.copyfile(source, unfinished)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path, newest_format: int) -> Record | None:
    """None if there is no such file."""
    if not path.exists():
        return None
    try:
        record: Record = json.loads(path.read_bytes())
        found = int(record["format"])
    except (ValueError, KeyError, TypeError):
        raise S4Error(f"{path} is damaged: delete it, and the run writes it again") from None
    check_format(path, found, newest_format)
    return record


def read_result(folder: Path) -> Record | None:
    """None unless a run has finished there."""
    return read_json(folder / RESULT, RESULT_FORMAT)


def read_header(journal: Path) -> Record | None:
    """The first line, which says what run this is. None unless s4ext wrote the file."""
    try:
        with journal.open("rb") as file:
            header = json.loads(file.readline())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    if not (isinstance(header, dict) and header.get("kind") == "s4ext-run"):
        return None
    check_format(journal, header["format"], JOURNAL_FORMAT)
    return {"command": "run"} | header


def read_records(journal: Path) -> dict[str, Record]:
    """Records by key, in order. A later one replaces an earlier one, and a torn last line is none.

    It only reads, so a run may be writing meanwhile.
    """
    _, *lines, _ = journal.read_bytes().split(b"\n")
    records = {}
    for number, line in enumerate(lines, 2):
        try:
            record = json.loads(line)
            records[record["key"]] = record
        except (ValueError, KeyError, TypeError):
            raise S4Error(f"{journal}, line {number} is damaged: delete that line") from None
    return records


def write_journal(path: Path, *records: Record) -> None:
    write_whole(path, "".join(json.dumps(record) + "\n" for record in records))

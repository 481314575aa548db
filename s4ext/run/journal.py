"""An append-only record of a run's finished work, one JSON object a line."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from s4ext.errors import S4Error
from s4ext.run.files import check_format, write_whole

FORMAT = 1

Record = dict[str, Any]


def read_header(path: Path) -> Record | None:
    """The first line, which says what run this is. None unless s4ext wrote the file."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline())
    except (FileNotFoundError, ValueError):
        return None
    if not (isinstance(header, dict) and header.get("kind") == "s4ext-run"):
        return None
    check_format(path, header["format"], FORMAT)
    return header


def write_header(path: Path, identity: Record) -> None:
    write_whole(path, json.dumps({"kind": "s4ext-run", "format": FORMAT, **identity}) + "\n")


class Journal:
    """Records by key. A later record replaces an earlier one with the same key."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._records: dict[str, Record] = {}
        contents = path.read_bytes()
        _, *lines, torn = contents.split(b"\n")
        for number, line in enumerate(lines, 2):
            try:
                record = json.loads(line)
                self._records[record["key"]] = record
            except (ValueError, KeyError, TypeError):
                raise S4Error(
                    f"{path}, line {number} is damaged: delete that line, and its work is redone"
                ) from None
        if torn:
            os.truncate(path, len(contents) - len(torn))

    def get(self, key: str) -> Record | None:
        return self._records.get(key)

    def latest(self, field: str) -> Any:
        """The last value that any record gave this field, or None."""
        values = (record.get(field) for record in reversed(self._records.values()))
        return next((value for value in values if value is not None), None)

    def append(self, kind: str, key: str, fields: Record) -> Record:
        record = {"kind": kind, "key": key, **fields}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, separators=(",", ":")) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._records[key] = record
        return record

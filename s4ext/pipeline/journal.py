"""An append-only record of a run's finished work, one JSON object a line."""

from __future__ import annotations

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from s4ext.errors import S4Error, check_format
from s4ext.pipeline.files import write_whole
from s4ext.ranks import ALONE, Ranks

FORMAT = 2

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


def write_header(path: Path, identity: Record) -> Record:
    header = {"kind": "s4ext-run", "format": FORMAT, **identity}
    write_whole(path, json.dumps(header) + "\n")
    return header


def read_records(path: Path) -> dict[str, Record]:
    """Records by key, in order. A later one replaces an earlier one, and a torn last line is none.

    It only reads, so a run may be writing meanwhile.
    """
    return _records(path.read_bytes(), path)


def _records(contents: bytes, path: Path) -> dict[str, Record]:
    _, *lines, _ = contents.split(b"\n")
    records = {}
    for number, line in enumerate(lines, 2):
        try:
            record = json.loads(line)
            records[record["key"]] = record
        except (ValueError, KeyError, TypeError):
            raise S4Error(
                f"{path}, line {number} is damaged: delete that line, and its work is redone"
            ) from None
    return records


def _take_up(path: Path) -> dict[str, Record]:
    contents = path.read_bytes()
    records = _records(contents, path)
    os.truncate(path, contents.rindex(b"\n") + 1)
    return records


class Journal:
    """Every rank holds the records, and the first has the file."""

    def __init__(self, path: Path, ranks: Ranks = ALONE) -> None:
        self._path, self._ranks = path, ranks
        self._records = ranks.from_first(partial(_take_up, path))

    def get(self, key: str) -> Record | None:
        return self._records.get(key)

    def of_kind(self, kind: str) -> list[Record]:
        return [record for record in self._records.values() if record["kind"] == kind]

    def latest(self, field: str) -> Any:
        """The last value that any record gave this field, or None."""
        values = (record.get(field) for record in reversed(self._records.values()))
        return next((value for value in values if value is not None), None)

    def append(self, kind: str, key: str, fields: Record) -> Record:
        """Ranks may differ in the fields, as in their timings. The first rank's count."""
        record = {"kind": kind, "key": key, **fields}
        self._records[key] = self._ranks.from_first(partial(self._write, record))
        return self._records[key]

    def _write(self, record: Record) -> Record:
        line = json.dumps(record, separators=(",", ":"))
        written = json.loads(line)
        # A resumed run comes to the same conclusions again.
        if written != self._records.get(record["key"]):
            try:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(line + "\n")
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                raise OSError(f"cannot write {self._path}: {error.strerror}") from None
        return written

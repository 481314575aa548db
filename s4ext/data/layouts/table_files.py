"""Reads the rows of a CSV, JSON or Parquet table as text."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from s4ext.data.layouts.archive import File
from s4ext.errors import S4Error

_SEPARATED = (".csv", ".tsv", ".txt")
_RECORDS = (".jsonl", ".ndjson", ".json")
_PARQUET = "metadata.parquet"
_SEPARATORS = ",;\t| "
_PROBE_BYTES = 2**18
ROWS_PROBED = 200


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def is_label_table(name: str) -> bool:
    """Whether a file of this name could be one."""
    return name.lower().endswith((*_SEPARATED, *_RECORDS)) or name == _PARQUET


def read_rows(file: File, is_image: Callable[[str], bool]) -> list[Row]:
    """Those that are not blank, or none if the first rows name no image. Keys become a header."""

    def count_images(rows: Iterable[Row]) -> int:
        return sum(len(r.cells) > 1 and any(map(is_image, r.cells)) for r in rows)

    if file.name == _PARQUET:
        rows = _with_header(enumerate(_parquet_records(file), 1))
        return rows if count_images(rows[:ROWS_PROBED]) else []
    with file.open() as contents:
        start = _text(contents.read(_PROBE_BYTES))
    if file.name.lower().endswith(_RECORDS) and start.lstrip().startswith("["):
        names_images = any(map(is_image, re.findall(r'"([^"]*)"', start)))
        return _with_header(enumerate(_listed_records(file), 1)) if names_images else []
    if file.name.lower().endswith(_RECORDS):
        if not count_images(_with_header(islice(_records(start, None), ROWS_PROBED))):
            return []
        return _with_header(_records(_text(file.read()), file))
    counts = {
        separator: count_images(islice(_separated(start, separator, None), ROWS_PROBED))
        for separator in (_SEPARATORS if file.name.lower().endswith(".txt") else _SEPARATORS[:-1])
    }
    best = max(counts, key=counts.__getitem__)
    rows = list(_separated(_text(file.read()), best, file)) if counts[best] else []
    for row in rows:
        # An open quote swallows the rows below it.
        for below in (cell.splitlines()[1:] for cell in row.cells if "\n" in cell):
            if any(best in line and any(map(is_image, line.split(best))) for line in below):
                raise S4Error(f"{file}, line {row.line}: there is a quote left open")
    return rows


def _text(contents: bytes) -> str:
    """Bytes that are no Unicode become U+FFFD, which is refused where a label or a name has it."""
    return contents.decode(json.detect_encoding(contents), "replace")


def _separated(text: str, separator: str, strict_for: File | None) -> Iterator[Row]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict_for:
            raise S4Error(f"{strict_for}, line {line}: {error}. Is a quote left open?") from None


def _records(text: str, strict_for: File | None) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            yield number, record
        elif strict_for and line.strip():
            raise S4Error(f"{strict_for}, line {number}: expected a JSON object, not {line!r:.60}")


def _listed_records(file: File) -> list[dict[str, Any]]:
    try:
        return [record for record in json.loads(_text(file.read())) if isinstance(record, dict)]
    except (ValueError, RecursionError) as error:
        raise S4Error(f"{file} cannot be read as JSON: {error}") from None


def _parquet_records(file: File) -> list[dict[str, Any]]:
    try:
        return list(pq.ParquetFile(pa.BufferReader(file.read())).read().to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise S4Error(f"{file} cannot be read as Parquet: {error}") from None


def _with_header(numbered: Iterable[tuple[int, dict[str, Any]]]) -> list[Row]:
    records = list(numbered)
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [Row(line, [_cell(record.get(key)) for key in keys]) for line, record in records]
    return [Row(0, keys), *rows]


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    return "" if value is None else str(value).strip()

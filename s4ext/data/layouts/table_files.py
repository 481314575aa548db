"""Reads the rows of a CSV, JSON or Parquet table, or of a workbook, as text."""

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
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_PARQUET = "metadata.parquet"
_SEPARATORS = ",;\t| "
_JSON_TEXT = re.compile(r'"([^"]*)"')
_SECOND_RECORD = re.compile(r"}\s*{")
_COCO = re.compile(
    r'"annotations"\s*:\s*\[\s*{[^{}]*"image_id"|"coco_url"\s*:|"images"\s*:\s*\[\s*{[^{}]*"file_name"'
)
_PROBE_BYTES = 2**18
ROWS_PROBED = 200


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def is_label_table(name: str) -> bool:
    """Whether a file of this name could be one. Excel keeps a ~$ file beside each open one."""
    is_table = name.lower().endswith((*_SEPARATED, *_RECORDS, *_WORKBOOKS)) or name == _PARQUET
    return is_table and not name.startswith("~$")


def is_coco(file: File) -> bool:
    with file.open() as contents:
        return bool(_COCO.search(_text(contents.read(_PROBE_BYTES))))


def read_rows(file: File, is_image: Callable[[str], bool], min_cells: int = 2) -> list[Row]:
    """Those that are not blank, or none if the first rows name no image. Keys become a header."""

    def count_images(rows: Iterable[Row]) -> int:
        return sum(len(r.cells) >= min_cells and any(map(is_image, r.cells)) for r in rows)

    if file.name == _PARQUET:
        rows = _with_header(enumerate(_parquet_records(file), 1))
        return rows if count_images(rows[:ROWS_PROBED]) else []
    if file.name.lower().endswith(_WORKBOOKS):
        sheets = {name: rows for name, rows in _sheets(file) if count_images(rows[:ROWS_PROBED])}
        if len(sheets) > 1:
            raise S4Error(
                f"{file} lists images in the sheets {' and '.join(sheets)}: save each that has "
                "labels as a file of its own, and move this one away"
            )
        return next(iter(sheets.values()), [])
    with file.open() as contents:
        start = _text(contents.read(_PROBE_BYTES))
    if file.name.lower().endswith(_RECORDS):
        if start.lstrip().startswith("[") or not _SECOND_RECORD.search(start):
            if not any(map(is_image, _JSON_TEXT.findall(start))):
                return []
            return _with_header(enumerate(_records_in(_document(file), is_image), 1))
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


def _document(file: File) -> Any:
    try:
        return json.loads(_text(file.read()))
    except (ValueError, RecursionError) as error:
        raise S4Error(f"{file} cannot be read as JSON: {error}") from None


def _records_in(document: Any, is_image: Callable[[str], bool]) -> list[dict[str, Any]]:
    """From a list of records or pairs, or an object keyed by image, alone or within an object."""
    if isinstance(document, dict) and not any(map(is_image, document)):
        inside = [value for value in document.values() if isinstance(value, dict | list)]
        document = inside[0] if len(inside) == 1 else None
    if isinstance(document, dict):
        # A bare number is more likely a class's than an image's.
        document = [[key, value] for key, value in document.items() if not key.isdecimal()]
    records = []
    for item in document if isinstance(document, list) else ():
        if isinstance(item, list) and len(item) == 2:
            name, value = item
            item = {"file": name} | (value if isinstance(value, dict) else {"value": value})
        if isinstance(item, dict):
            records.append(item)
    return records


def _sheets(file: File) -> Iterator[tuple[str, list[Row]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
        for name in workbook.sheet_names:
            rows = workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
            cells = ([_cell(value) for value in row] for row in rows)
            yield name, [Row(line, own) for line, own in enumerate(cells, 1) if any(own)]
    except CalamineError as error:
        raise S4Error(
            f"{file} could hold labels, and cannot be read ({error}): save it as CSV UTF-8, and "
            "move it away"
        ) from None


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

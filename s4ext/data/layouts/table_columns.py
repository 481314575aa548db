"""Finds the columns of a table that give each row's image, label and split."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property, lru_cache

from s4ext.data.layouts.archive import File
from s4ext.data.layouts.image_index import ImageIndex, folder_split
from s4ext.data.layouts.listing import IMAGE_ENDING
from s4ext.data.layouts.split_names import is_held_out, split_called
from s4ext.data.layouts.table_files import ROWS_PROBED, Row
from s4ext.data.shard import composed
from s4ext.errors import S4Error

# These match a heading in lower case, with its letters alone.
_IMAGE = re.compile("(image|img|file|photo|picture)s?(name|path|file|filename|id)?s?|f?name|paths?")
_ID = re.compile("id(code)?|.+id")
_LABEL = (
    re.compile("labels?"),
    re.compile("(class|classe|category|categories|target|label|finelabel)s?(name|id|idx|index)?|y"),
)
_SPLIT = re.compile("(data)?(split|set)|subset|partition|usage|phase")
_IS_SPLIT = re.compile("(?:is)?(train|val|valid|test)(?:ing|ation)?(?:set|image)?")
_NO_LABEL = re.compile(
    "unnamed|index|(image|img)?(width|height)|(file)?size|[xy](min|max)|k?fold|text|captions?"
    "|prompt|description|url|licen[cs]e|author|date|time|timestamp|comments?|notes?|objects"
    "|photographer|credits?|copyright|channels"
)
_TRUTH = {"1": True, "true": True, "0": False, "false": False, "": False}
_NO_VALUE = ("", "nan", "n/a", "#n/a", "null")
_NUMBER = re.compile(r"-?\d+(?:[.,](\d+))?")
_SPACED = re.compile(r"\d{1,3}( \d{3})+")
_EXPONENT = re.compile(r"-?\d(?:[.,]\d+)?[eE][+-]\d\d")
_TOTAL = re.compile("(grand|sub)?totals?|sum")
_ONE_HOT = "its columns of 0 and 1"
_ROBOFLOW = "_classes.csv"


class Table:
    """`rows` are those below the header, if there is one."""

    def __init__(
        self, file: File, rows: Sequence[Row], image_column: int, index: ImageIndex
    ) -> None:
        self.file, self.image_column = file, image_column
        header = _header(rows, image_column, index)
        self.has_header = header is not None
        if header:
            rows = [r for r in rows if r.line > header.line and r.cells != header.cells]
        self.rows = [row for row in rows if not _is_remark(row, image_column, index)]
        width = max((len(row.cells) for row in self.rows), default=0)
        self._headings = header.cells if header else [""] * width
        self._keys = list(map(_key, self._headings))
        self._others = [
            column
            for column in range(len(self._headings))
            if column != image_column and any(row.cell(column) for row in self.rows)
        ]
        self._unmarked: list[Row] = []
        used = {image_column, *self._others}
        self._blank = [key for column, key in enumerate(self._keys) if column not in used]

    @classmethod
    def of(cls, file: File, rows: Sequence[Row], index: ImageIndex) -> Table | None:
        """None if no column names images. A count or a label may happen to, as 1 does 1.jpg."""
        probed = rows[:ROWS_PROBED]

        def fit(column: int) -> tuple[bool, bool, bool, int]:
            cells = {row.cell(column) for row in probed}
            found = [cell for cell in cells if index.has(cell)]
            worded = [cell for cell in found if not _NUMBER.fullmatch(cell)]
            keys = [_key(cell) for cell in cells.difference(found)] if found else []
            return (
                any(map(index.has_in_full, found)) or 2 * len(worded) > len(cells),
                any(map(_IMAGE.fullmatch, keys)),
                any(map(_ID.fullmatch, keys)),
                len(found),
            )

        fits = [fit(column) for column in range(max((len(r.cells) for r in probed), default=0))]
        if not fits or not (best := max(fits))[3]:
            return None
        table = cls(file, rows, fits.index(best), index)
        is_list = best[3] == len(probed) > 2 or (2 * best[3] > len(probed) and table.heads_a_label)
        return table if any(best[:3]) or is_list else None

    @property
    def heads_a_label(self) -> bool:
        return any(self._columns(words, self._others) for words in _LABEL)

    def lacks_labels_of(self, other: Table) -> bool:
        """As a competition's test.csv has every column of its train.csv but the label."""
        is_part = self.has_header and set(self._keys) < set(other._keys)
        has_own = self.heads_a_label or _ONE_HOT in self.readings
        return is_part and not has_own and not set(other.readings) <= set(self._headings)

    def place(self, row: Row) -> str:
        return f"{self.file}, line {row.line}"

    @cached_property
    def readings(self) -> dict[str, list[str]]:
        """Each column that could be the label, by its heading, with a value for each row."""
        others = [column for column in self._others if column != self._split_column]
        flags = [c for c in others if self.has_header and self._is_flag(c)]
        named = next(filter(None, (self._columns(words, others) for words in _LABEL)), [])
        if self.file.name == _ROBOFLOW or self._is_one_hot(flags, others, named):
            return {_ONE_HOT: self._one_hot(flags)}
        # A test table may have the column, and nothing in it.
        if not named and any(words.fullmatch(key) for words in _LABEL for key in self._blank):
            return {}
        if not named:
            named = [c for c in others if not _NO_LABEL.fullmatch(self._keys[c])]
            counts = {column: len(set(self._values(column))) for column in named}
            if len(named) > 1 or len(self.rows) > 10:
                often = [c for c in named if 2 * counts[c] <= max(len(self.rows), 4)]
                # Beside those, words that repeat at all may be classes with few images each.
                named = often and [c for c in named if c in often or self._has_rare_classes(c)]
            named = [column for column in named if counts[column] > 1] or named
        # Of columns that say the same, such as class_id and class_name, the one in words stays.
        distinct: list[int] = []
        for column in sorted(named, key=lambda c: all(map(_NUMBER.fullmatch, self._values(c)))):
            if not any(agree(self._values(column), self._values(kept)) for kept in distinct):
                distinct.append(column)
        return {self._heading(column): self._values(column) for column in distinct}

    def labels(self) -> list[str]:
        """The class of each row, or "" for none."""
        if len(self.readings) > 1:
            raise S4Error(
                f"{self.file} could have its labels in {' or '.join(self.readings)}: "
                "head the right column, and no other, label"
            )
        (values,) = self.readings.values()
        for row, value in zip(self.rows, values, strict=True):
            if any(row.cells[len(self._headings) :]):
                raise S4Error(
                    f"{self.place(row)} has more cells than the header: put quotes around a "
                    "value that holds the separator"
                )
            if problem := _problem(value):
                raise S4Error(f"{self.place(row)}: the label {value!r:.60} {problem}")
        if self._unmarked:
            raise S4Error(
                f"{self.place(self._unmarked[0])} has 0 for every class, which could be a class of "
                "its own or no label: add a column for that class, or remove such rows"
            )
        classes = {value: _class(value) for value in set(values)}
        names = set(classes.values()) - {""}
        # R writes NA for none, and Hugging Face -1. But -1 beside 1 is a class.
        if all(map(_NUMBER.fullmatch, names - {"NA"})):
            is_signed = "1" in names and names <= {"-1", "0", "1", "NA"}
            names -= {"NA"} if is_signed else {"NA", "-1"}
        return [classes[value] if classes[value] in names else "" for value in values]

    def splits(self) -> list[str | None]:
        """Of each row, where a column says."""
        if (column := self._split_column) is None:
            return [None] * len(self.rows)
        if flag := _IS_SPLIT.fullmatch(self._keys[column]):
            yes, no = split_called(flag[1]), "test" if flag[1] == "train" else "train"
            return [yes if _TRUTH[value] else no for value in self._lower(column)]
        named = {value: _split(value) for value in set(self._values(column))}
        for row in self.rows:
            if (value := row.cell(column)) and not named[value]:
                raise S4Error(
                    f"{self.place(row)}: the split {value!r:.60} is not train, val or test"
                )
        return [named[value] for value in self._values(column)]

    @cached_property
    def _split_column(self) -> int | None:
        for column in self._others:
            key, values = self._keys[column], set(self._lower(column)) - {""}
            if any(words.fullmatch(key) for words in _LABEL):
                continue
            # Among columns of 0 and 1 for each class, train is one.
            is_alone = key.startswith("is") or (self.heads_a_label and key != "valid")
            if _IS_SPLIT.fullmatch(key) and values <= _TRUTH.keys() and is_alone:
                return column
            if key == "split" or (_SPLIT.fullmatch(key) and any(map(_split, values))):
                return column
            if len(self._others) > 1 and all(split_called(v) or is_held_out(v) for v in values):
                return column
        return None

    def _has_rare_classes(self, column: int) -> bool:
        values = set(self._values(column))
        return 10 * len(values) <= 9 * len(self.rows) and not re.search(r"\d", "".join(values))

    def _is_flag(self, column: int) -> bool:
        """Of 0 and 1, but for a few mistakes."""
        odd = [value for value in self._lower(column) if value not in _TRUTH]
        return 10 * len(odd) <= len(self.rows) and not any(map(str.isdecimal, odd))

    def _is_one_hot(self, flags: list[int], others: list[int], named: list[int]) -> bool:
        """A class may be called label or target, so there the rows must bear the reading out."""
        if len(flags) < 2 or not set(named) <= set(flags):
            return False
        sums = [
            sum(_TRUTH.get(value, False) for value in row)
            for row in zip(*map(self._lower, flags), strict=True)
        ]
        return set(sums) == {1} or (flags == others and not named)

    def _one_hot(self, flags: list[int]) -> list[str]:
        classes = {c: self._headings[c] for c in flags if self._keys[c] != "unlabeled"}
        for column, name in classes.items():
            for row, value in zip(self.rows, self._lower(column), strict=True):
                if value not in _TRUTH:
                    raise S4Error(f"{self.place(row)}: {name} must be 0 or 1, not {value!r:.60}")
        truths = zip(*map(self._lower, classes), strict=True) if classes else [()] * len(self.rows)
        chosen = [
            [n for n, t in zip(classes.values(), row, strict=True) if _TRUTH[t]] for row in truths
        ]
        # Roboflow writes these for images that were not labelled.
        if any(chosen) and self.file.name != _ROBOFLOW and len(classes) == len(flags):
            self._unmarked = [
                row
                for row, names in zip(self.rows, chosen, strict=True)
                if not names and any(map(row.cell, flags))
            ]
        return [str(names) if len(names) > 1 else "".join(names) for names in chosen]

    def _columns(self, words: re.Pattern[str], among: list[int]) -> list[int]:
        return [column for column in among if words.fullmatch(self._keys[column])]

    def _heading(self, column: int) -> str:
        heading = self._headings[column]
        return heading if heading and self._headings.count(heading) == 1 else f"column {column + 1}"

    def _values(self, column: int) -> list[str]:
        return [row.cell(column) for row in self.rows]

    def _lower(self, column: int) -> list[str]:
        return [_class(value.lower()) for value in self._values(column)]


def agree(one: Sequence[object], other: Sequence[object]) -> bool:
    """Whether the two put the same rows together, whatever they call them."""
    return len(set(one)) == len(set(other)) == len(set(zip(one, other, strict=True)))


def _header(rows: Sequence[Row], column: int, index: ImageIndex) -> Row | None:
    """Titles may lie above it, and rows of missing images below."""
    above = []
    for row in rows:
        cell = row.cell(column)
        if index.has(cell) or IMAGE_ENDING.search(cell):
            break
        if sum(map(bool, row.cells)) > 1 or (cell == "" and any(row.cells[column:])):
            above.append(row)
    known = [
        r for r in above if any(w.fullmatch(_key(c)) for c in r.cells for w in (_IMAGE, *_LABEL))
    ]
    worded = [row for row in above if not re.search(r"\d", row.cell(column))]
    return next(iter(known[::-1] + worded[::-1]), None)


def _is_remark(row: Row, column: int, index: ImageIndex) -> bool:
    """A title, a note, units or a total. An image without a label can go with them."""
    cell = row.cell(column)
    is_total = _TOTAL.fullmatch(cell.lower().replace(" ", "")) and not index.has(cell)
    return not cell or bool(is_total) or sum(map(bool, row.cells)) < 2


def _key(heading: str) -> str:
    return "" if re.search(r"\d\.|/", heading) else re.sub("[^a-z]", "", heading.lower())


def _split(value: str) -> str | None:
    return folder_split((value,))


@lru_cache(maxsize=2**14)
def _class(value: str) -> str:
    """Spreadsheets, pandas and NumPy also write 1000 as 1000.0, 1 000 and 1.0e+03."""
    value = " ".join(composed(value).replace("\0", " ").split())
    plain = unicodedata.normalize("NFKC", value)
    if _SPACED.fullmatch(plain):
        return plain.replace(" ", "")
    if _EXPONENT.fullmatch(plain):
        return f"{Decimal(plain.replace(',', '.')).normalize():f}"
    if number := _NUMBER.fullmatch(plain):
        # 1,000 could be one or a thousand.
        is_whole = number[1] and number[1] != "000" and not number[1].strip("0")
        return plain[: number.start(1) - 1] if is_whole else plain
    return "" if value.lower() in _NO_VALUE else value


def _problem(value: str) -> str | None:
    if "\ufffd" in value:
        return "is not UTF-8 text: save the table as CSV UTF-8"
    if "\n" in value or "\r" in value:
        return "runs over several lines"
    if value.startswith("[") and value.endswith("]") and "," in value:
        return "is several, and an image can have only one"
    if (number := _NUMBER.fullmatch(_class(value))) and number[1]:
        return "is no whole number, or has a separator of thousands"
    return None

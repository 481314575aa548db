"""Reads Parquet files in Hugging Face's layout."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from s4ext.data.layouts.archive import File
from s4ext.data.layouts.listing import Listing, Parts
from s4ext.data.layouts.split_names import SplitIn
from s4ext.data.shard import IMAGE_KEYS, LABEL_KEYS, Shard, StoredImage, no_labels, numbered
from s4ext.errors import NoLabelsError, S4Error

_SHARD_NUMBER = re.compile(r"-\d+-of-(\d+)")
_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 2**20


def read_parquet(
    listing: Listing, files: Sequence[Parts], split_in: SplitIn, unnamed: str, labelled: bool
) -> dict[str, list[Shard]]:
    """The shards of each split that has images. If no file names one, it is `unnamed`."""
    splits = {}
    for split, own in _files_by_split(listing, files, split_in, unnamed).items():
        _check_complete(listing, split, own)
        if shards := [shard for parts in own if (shard := _shard(listing.file(parts), labelled))]:
            splits[split] = shards
    if not splits:
        raise NoLabelsError(
            f"{listing.folder} has no labelled images: its Parquet files' labels are withheld"
        )
    return splits


def _files_by_split(
    listing: Listing, files: Sequence[Parts], split_in: SplitIn, unnamed: str
) -> dict[str, list[Parts]]:
    splits = {parts: split_in("/".join(parts)) for parts in files}
    if not any(splits.values()):
        if len({parts[:-1] for parts in files}) > 1:
            raise S4Error(
                f"{listing.folder} has Parquet files in several folders: name one of them"
            )
        return {unnamed: list(files)}
    by_split: dict[str, list[Parts]] = {}
    for parts, split in splits.items():
        if split:
            by_split.setdefault(split, []).append(parts)
        else:
            listing.leave_out([parts], "its name does not say train, val or test")
    return by_split


def _check_complete(listing: Listing, split: str, files: Sequence[Parts]) -> None:
    if len(folders := sorted({listing.folder.joinpath(*parts[:-1]) for parts in files})) > 1:
        raise S4Error(f"both {folders[0]} and {folders[1]} hold a {split} split: name one of them")
    for parts in files:
        if (match := _SHARD_NUMBER.search(parts[-1])) and int(match[1]) != len(files):
            raise S4Error(
                f"{listing.file(parts)} is one of {int(match[1])} shards, but the {split} split "
                f"has {len(files)} files: download it again"
            )


@contextmanager
def _opened(path: File) -> Iterator[pq.ParquetFile]:
    with path.open() if path.member else nullcontext(path.path) as source:
        try:
            # Without these, a row group is read whole, and one can hold the entire split.
            with pq.ParquetFile(source, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise S4Error(f"{path} cannot be read as Parquet: {error}") from None


def _shard(path: File, labelled: bool) -> Shard | None:
    """None for a file without labelled rows. Hugging Face marks withheld labels with -1."""
    with _opened(path) as file:
        schema = file.schema_arrow
        images = partial(_images, path, _column(path, schema, IMAGE_KEYS))
        if not labelled:
            rows = file.metadata.num_rows
            return Shard(str(path), no_labels(rows), None, images, path.version) if rows else None
        label_column = _column(path, schema, LABEL_KEYS)
        values = file.read([label_column])[label_column].to_pylist()
    if all(value == -1 for value in values):
        return None
    if None in values:
        raise S4Error(f"{path}, row {values.index(None)}: the label is missing")
    names: tuple[str, ...] | None
    if isinstance(values[0], str):
        labels, names = numbered(values)
    elif isinstance(values[0], int):
        labels, names = np.array(values), _declared_names(path, schema, label_column)
    else:
        raise S4Error(f"{path}: labels must be integers or names, not {values[0]!r:.60}")
    return Shard(str(path), labels.astype(np.int64), names, images, path.version)


def _column(path: File, schema: pa.Schema, candidates: Sequence[str]) -> str:
    for name in candidates:
        if name in schema.names:
            return name
    # A column of some other name may well hold the labels.
    is_bare = candidates == LABEL_KEYS and len(schema.names) == 1
    raise (NoLabelsError if is_bare else S4Error)(
        f"{path} needs a column named {' or '.join(candidates)}, and has {', '.join(schema.names)}"
    )


def _declared_names(path: File, schema: pa.Schema, column: str) -> tuple[str, ...] | None:
    try:
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        names = metadata.get("info", {}).get("features", {}).get(column, {}).get("names")
        return tuple(map(str, names)) if names else None
    except (ValueError, AttributeError, TypeError) as error:
        raise S4Error(f"{path} has damaged Hugging Face metadata: {error}") from None


def _images(path: File, column: str) -> Iterator[StoredImage]:
    with _opened(path) as file:
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=[column])
        for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
            fields = cell if isinstance(cell, dict) else {"bytes": cell}
            name = f"{path}, row {row}" + (f" ({fields['path']})" if fields.get("path") else "")
            if not isinstance(fields.get("bytes"), bytes):
                raise S4Error(f"{name}: the column {column} holds no image file's bytes")
            yield name, fields["bytes"]

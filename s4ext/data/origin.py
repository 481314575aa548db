"""Where a data set comes from. Pillow and PyArrow are imported only when it needs them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from s4ext.data.cache import pool_of
from s4ext.data.division import SPLITS
from s4ext.data.layouts.cifar import DOWNLOAD_PREFIX, download_cifar
from s4ext.data.pool import Pool
from s4ext.data.shard import Shard
from s4ext.data.target import Target
from s4ext.errors import NoLabelsError, S4Error, S4Warning

Shards = dict[str, list[Shard]]


class Origin:
    """A path or datasets, which can be decoded again for another target."""

    def __init__(
        self,
        source: Any,
        on_progress: Callable[[int, int], object] | None = None,
        format_1: bool = False,
        labelled: bool | None = True,
    ) -> None:
        self.labelled = labelled
        """None until `shards` has looked for labels."""
        self._source, self._on_progress, self._format_1 = source, on_progress, format_1
        self._pools: dict[Target, Pool] = {}
        self.path: str | None = None
        if isinstance(source, str | os.PathLike):
            is_name = str(source).startswith(DOWNLOAD_PREFIX)
            self.path = str(source) if is_name else os.path.abspath(Path(source).expanduser())

    def __reduce__(self) -> tuple[Any, ...]:
        # Neither a dataset nor a callback need be fit for pickling.
        return Origin, (self.path, None, self._format_1, self.labelled)

    def __str__(self) -> str:
        return str(self._source) if self.path else "the data"

    def shards(self, target: Target) -> Shards:
        """The splits that exist, training first."""
        if self.labelled is None:
            # A reading that finds no labels may first warn of images that the next one takes.
            with warnings.catch_warnings(record=True, action="always") as caught:
                try:
                    self.labelled = True
                    found = self.shards(target)
                except NoLabelsError:
                    self.labelled = False
            if self.labelled:
                for each in caught:
                    warnings.warn(each.message, stacklevel=2)
                return found

        from s4ext.data.layouts.dataset import read_datasets
        from s4ext.data.layouts.detect import read_path

        if self.path is None:
            found = read_datasets(self._source, target, self.labelled)
        elif self.path.startswith(DOWNLOAD_PREFIX):
            found = download_cifar(self.path)
        else:
            found = read_path(Path(self._source).expanduser(), self._format_1, self.labelled)
        if not self.labelled and len(found) == 1:
            return {"train": found.popitem()[1]}
        return {name: found[name] for name in SPLITS if name in found}

    def decoded(self, shards: Shards, target: Target) -> Pool:
        from s4ext.data.decode import decode
        from s4ext.data.survey import settled

        target, joined = settled(shards, target), list(chain(*shards.values()))
        fill = partial(decode, joined, target, report=self._on_progress)
        return pool_of(self.path and os.path.realpath(self.path), joined, target, fill)

    def decoded_again(self, target: Target) -> Pool:
        if self._source is None:
            raise S4Error("a pickled split has left its dataset behind")
        if target not in self._pools:
            # The first reading gave them.
            with warnings.catch_warnings(action="ignore", category=S4Warning):
                again = Origin(self.path or self._source, None, self._format_1, self.labelled)
                shards = again.shards(target)
            self._pools[target] = self.decoded(shards, target)
        return self._pools[target]

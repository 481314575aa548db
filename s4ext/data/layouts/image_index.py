"""Finds the image that a cell of a table stands for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import takewhile

from s4ext.data.layouts.listing import IMAGE_ENDING, UNREAD_PICTURE_ENDING, Parts
from s4ext.data.layouts.split_names import is_held_out, split_in
from s4ext.data.shard import composed

_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")


class ImageIndex:
    """A cell holds a path or a name, with or without its ending and a number's leading zeros."""

    def __init__(self, images: Sequence[Parts]) -> None:
        self._folder = cache(_folded)
        self._folders = {self._folder(name) for parts in images for name in parts[:-1]}
        self._splits = {folder_split(parts[:-1]) for parts in images}
        # By a form of the name, alone and with the folder, since 1.jpg may be in every class.
        self._images = defaultdict[tuple[str | None, int, str], list[Parts]](list)
        for parts in images:
            for form in enumerate(_forms(parts[-1])):
                self._images[None, *form].append(parts)
                if len(parts) > 1:
                    self._images[self._folder(parts[-2]), *form].append(parts)

    def has(self, cell: str) -> bool:
        return any((None, *form) in self._images for form in enumerate(_forms(_parts(cell)[-1])))

    def has_in_full(self, cell: str) -> bool:
        """Whether the cell is an image's name, ending and all, which no count or code could be."""
        return bool(IMAGE_ENDING.search(cell)) and self.has(cell)

    def find(self, cell: str, table: Parts, split: str | None, label: str) -> list[Parts]:
        """The images that fit best, for a row of `split` in a table in the folder `table`."""
        *folders, name = _parts(cell)
        folders = [self._folder(folder) for folder in folders if folder not in ("", ".", "..")]
        # A path is taken at its word, unless it is from another machine.
        parent = folders[-1] if folders and folders[-1] in self._folders else None
        split = folder_split(tuple(folders)) or split
        table_split = folder_split(table)

        def fit(image: Parts) -> tuple[int, int, bool, bool, bool, bool]:
            own = [self._folder(folder) for folder in image[:-1]]
            return (
                shared_depth(own[::-1], folders[::-1]),
                shared_depth(image[:-1], table),
                folder_split(image[:-1]) == (split or "train"),
                folder_split(image[:-1]) is None,
                own[-1:] == [_folded(label)],
                composed(image[-1]) == composed(name),
            )

        def is_allowed(image: Parts) -> bool:
            """A missing image must not be replaced by its namesake in another split."""
            wanted, own = split or table_split, folder_split(image[:-1])
            return own in (wanted, None) or wanted is None or wanted not in self._splits

        for candidates in self._candidates(name, parent, _folded(label)):
            if parent is None or len(candidates) > 1 or folder_split(tuple(folders)):
                candidates = list(filter(is_allowed, candidates))
            if len(candidates) == 1:
                return candidates
            if candidates:
                best = max(fits := list(map(fit, candidates)))
                return [image for image, own in zip(candidates, fits, strict=True) if own == best]
        return []

    def _candidates(self, name: str, parent: str | None, label: str) -> Iterator[list[Parts]]:
        for form in enumerate(_forms(name)):
            if parent is None and label in self._folders:
                yield self._images.get((label, *form), [])
            yield self._images.get((parent, *form), [])


@lru_cache(maxsize=2**14)
def folder_split(folders: Parts) -> str | None:
    """The split that the outermost such folder is named as, or "eval"."""
    names = ("eval" if is_held_out(name) else split_in(name) for name in folders)
    return next(filter(None, names), None)


def shared_depth(*paths: Sequence[str]) -> int:
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))


def _parts(cell: str) -> list[str]:
    return cell.replace("\\", "/").split("/")


def _folded(name: str) -> str:
    return composed(name).casefold()


def _forms(name: str) -> list[str]:
    """From the closest to the loosest: the name, its stem, and the number that this is."""
    name = _folded(name)
    stem = UNREAD_PICTURE_ENDING.sub("", IMAGE_ENDING.sub("", name))
    return [name, stem, number[1]] if (number := _WHOLE_NUMBER.fullmatch(stem)) else [name, stem]

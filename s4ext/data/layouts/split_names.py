"""The split that the name of a folder, a file or an array stands for."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

SplitIn = Callable[[str], str | None]

SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLER = "(?:sets?|data|dataset|images?|imgs?|labels?|split|folder|dir|files)"
_SPLIT_WORD = re.compile(rf"({'|'.join(SPLIT_OF_WORD)}){_FILLER}?")
_HELD_OUT = re.compile(rf"(?:eval|evaluation|holdout|heldout){_FILLER}?")


def words_of(name: str) -> list[str]:
    """Of a name such as seg_train, Train2017 or trainLabels."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def splits_in(name: str) -> list[str]:
    matches = map(_SPLIT_WORD.fullmatch, words_of(name))
    return [SPLIT_OF_WORD[match[1]] for match in matches if match]


def split_in(name: str) -> str | None:
    """The split that the last such word of a name such as seg_train stands for."""
    return next(iter(splits_in(name)[::-1]), None)


def split_called(name: str) -> str | None:
    """The split, if the name says nothing else: test_images does, and "test tube" does not."""
    return split_in(name) if _SPLIT_WORD.fullmatch("".join(words_of(name))) else None


def split_alone(name: str) -> str | None:
    """The split that a folder with none beside it is. One called test_data is a whole data set."""
    return SPLIT_OF_WORD.get(re.sub(r"[ _-]?set$", "", name.lower()))


def is_held_out(name: str) -> bool:
    """Whether it is a name such as eval, which may mean val or test."""
    return bool(_HELD_OUT.fullmatch("".join(words_of(name))))


def held_out_split(taken: Collection[str | None]) -> str | None:
    """What such a name stands for, beside the splits that are named."""
    return next((split for split in ("test", "val") if split not in taken), None)

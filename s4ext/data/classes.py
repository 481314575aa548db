"""Which names, in two lists of classes, mean the same class."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

_IMAGENET_CLASSES = 1000
# Alone, or before a name, as in "n02085620-Chihuahua".
_WORDNET_ID = re.compile(r"(n\d{8})(?![^\W_])", re.IGNORECASE)
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[ ,-]+(?=[^\W\d_])")


@dataclass(frozen=True)
class _Class:
    """`wordings` are its name and, if it has a WordNet id, ImageNet's name for that."""

    wordnet_id: str | None
    wordings: tuple[str, ...]


def match_classes(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """For each of `names`, the position of that class in `known`, or None. No two share one.

    The closest reading wins: the same WordNet id, the same text, one of the synonyms that commas
    part, and then those two whatever the case and separators. A name with two equally close
    readings, such as ImageNet's "crane", matches neither. Positions count only where both lists
    are as long, no name matches, and one of them has just the numbers from 0 in place of names.
    """
    ours, theirs = ([unicodedata.normalize("NFC", str(n)) for n in each] for each in (names, known))
    if ours == theirs:
        return list(range(len(ours)))
    found = _matches(_classes(ours), _classes(theirs))
    if not found and len(ours) == len(theirs):
        if are_positions(ours):
            return [int(_spelling(name)) for name in ours]
        if are_positions(theirs):
            places = {int(_spelling(name)): place for place, name in enumerate(theirs)}
            return [places[position] for position in range(len(ours))]
    return [found.get(position) for position in range(len(ours))]


def are_positions(names: Sequence[str]) -> bool:
    """Whether these are the numbers from 0, which stand in for classes that have no names."""
    return {_spelling(name) for name in names} == set(map(str, range(len(names))))


@cache
def imagenet_names() -> tuple[str, ...]:
    """ImageNet's 1,000 classes, in the order of the models trained on it."""
    return tuple(imagenet_classes("imagenet-1k").values())


@cache
def imagenet_classes(subset: str) -> dict[str, str]:
    """Names by WordNet id, in the order of the models trained on that subset."""
    from timm.data import ImageNetInfo

    classes = ImageNetInfo(subset)
    return {each: classes.label_name_to_description(each) for each in classes.label_names()}


def _classes(names: list[str]) -> list[_Class]:
    ids = [match[1].lower() if (match := _WORDNET_ID.match(name)) else None for name in names]
    if len(names) == _IMAGENET_CLASSES and not any(ids):
        ids = _ids_by_imagenet_order(names)
    described = (
        imagenet_classes("imagenet-21k-goog") | imagenet_classes("imagenet-1k") if any(ids) else {}
    )
    return [
        _Class(wordnet_id, (name, described[wordnet_id]) if wordnet_id in described else (name,))
        for name, wordnet_id in zip(names, ids, strict=True)
    ]


def _ids_by_imagenet_order(names: list[str]) -> list[str | None]:
    """In ImageNet's own list the position tells the two cranes apart, however it words them."""
    standard = [_synonyms(name, _spelling) for name in imagenet_names()]
    given = [_synonyms(name, _spelling) for name in names]
    in_place = [bool(one & other) for one, other in zip(given, standard, strict=True)]
    if 2 * sum(in_place) < len(names):
        return [None] * len(names)
    taken = frozenset[str]().union(*standard)
    return [
        wordnet_id if agrees or not synonyms & taken else None
        for wordnet_id, agrees, synonyms in zip(
            imagenet_classes("imagenet-1k"), in_place, given, strict=True
        )
    ]


def _spelling(name: str) -> str:
    """Signs stay unless they part two words, since "A-" is not "A", nor "1-2" "12"."""
    name = " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
    return name.lstrip("0") or "0" if name.isdecimal() else _BETWEEN_WORDS.sub("", name)


def _synonyms(name: str, spell: Callable[[str], str]) -> frozenset[str]:
    return frozenset(spell(part) for part in re.split(r",[\s_]+|,(?!\d)", name) if part)


_Reading = Callable[[_Class], Iterable[frozenset[str]]]
_READINGS: tuple[_Reading, ...] = (
    lambda each: [frozenset([each.wordnet_id])] if each.wordnet_id else [],
    lambda each: [frozenset([name]) for name in each.wordings],
    lambda each: [_synonyms(name, str.strip) for name in each.wordings],
    lambda each: [frozenset([_spelling(name)]) for name in each.wordings],
    lambda each: [_synonyms(name, _spelling) for name in each.wordings],
)


def _matches(ours: list[_Class], theirs: list[_Class]) -> dict[int, int]:
    found: dict[int, int] = {}
    for reading in _READINGS:
        if len(found) == len(ours):
            break
        holders, taken = defaultdict(list), set(found.values())
        for position in set(range(len(theirs))) - taken:
            for words in reading(theirs[position]):
                for word in words:
                    holders[word].append((position, words))
        # One's synonyms must all be the other's: "apple, red" is not "apple, green".
        pairs = {
            (own, position)
            for own in set(range(len(ours))) - found.keys()
            for words in reading(ours[own])
            for word in words
            for position, others in holders.get(word, ())
            if (words <= others or others <= words) and not _differ(ours[own], theirs[position])
        }
        left, right = Counter(own for own, _ in pairs), Counter(other for _, other in pairs)
        found |= {own: other for own, other in pairs if left[own] == right[other] == 1}
    return found


def _differ(one: _Class, other: _Class) -> bool:
    return bool(one.wordnet_id and other.wordnet_id and one.wordnet_id != other.wordnet_id)

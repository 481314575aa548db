"""Decides which images are for training, validation and testing."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from s4ext.data.pool import Rows
from s4ext.seen import Identities, Seen

SPLITS = ("train", "val", "test")
HELD_ONE_IN = 10
_MAX_HELD_IMAGES = 10_000
_TRAIN = SPLITS.index("train")
# Where each split's share of the lots begins. They lie apart, so that neither moves the other.
_FIRST_LOT = {"train": 0.75, "val": 0.5, "test": 0.0}

Labels = Mapping[str, NDArray[np.int64]]
"""Of each split that the data has, with training first. Rows count through them all in order."""


@dataclass
class Division:
    rows: dict[str, Rows]
    held_out: list[str] = field(default_factory=list)
    """The splits that were taken from the training images."""
    left_out: list[tuple[str, int, str]] = field(default_factory=list)
    """The split that images were taken out of, their number and the reason."""

    def leave_out(
        self, split: str, identities: Identities, banned: Identities, reason: str
    ) -> None:
        if split not in self.rows:
            return
        is_banned = np.isin(identities[self.rows[split]], banned)
        if is_banned.any():
            self.left_out.append((split, int(is_banned.sum()), reason))
            self.rows[split] = self.rows[split][~is_banned]
        if is_banned.all():
            del self.rows[split]


def by_content(
    labels: Labels,
    identities: Identities,
    seed: int,
    seen: Seen,
    val_share: float = 1 / HELD_ONE_IN,
) -> Division:
    """No image is in two splits, and each stays on the side that `seen` has it on."""
    division = Division(_given_rows(labels))
    rows = division.rows
    for name in ("test", "val"):
        division.leave_out(name, identities, seen.train, "the supernet has trained on them")
    for name, others in (("test", ("val", "train")), ("val", ("train",))):
        for other in others if name in rows else ():
            reason = f"they are also in the {name} split"
            division.leave_out(other, identities, identities[rows[name]], reason)
    for name in ("test", "val"):
        if name in rows:
            reason = f"they were among the supernet's {name} images"
            division.leave_out("train", identities, getattr(seen, name), reason)
    if "train" not in rows:
        return division

    pool, missing = rows.pop("train"), [name for name in ("val", "test") if name not in rows]
    lots = _lots(identities[pool], seed)
    places = _places(identities[pool], labels["train"][pool], lots, missing, seen, val_share)
    for name in missing:
        if len(held := np.flatnonzero(places == SPLITS.index(name))):
            rows[name] = pool[held[np.argsort(lots[held], kind="stable")]]
            division.held_out.append(name)
    if len(kept := pool[places == _TRAIN]):
        rows["train"] = _mostly_in_place(kept)
    else:
        division.left_out.append(("train", len(pool), "the supernet has held them out"))
    return division


def by_position(labels: Labels, seed: int) -> Division:
    """An exact tenth of each class, for data that never changes: one more image moves them all."""
    rows = _given_rows(labels)
    count = min(len(labels.get("train", ())) // HELD_ONE_IN, _MAX_HELD_IMAGES)
    held_out = [name for name in ("val", "test") if count and name not in rows]
    for name in reversed(held_out):
        pool = rows["train"]
        kept, held = _stratified(labels["train"][pool], count, seed)
        rows["train"], rows[name] = pool[kept], pool[held]
    return Division(rows, held_out)


def _given_rows(labels: Labels) -> dict[str, Rows]:
    ends = np.cumsum([len(own) for own in labels.values()])
    return dict(zip(labels, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))


def _lots(identities: Identities, seed: int) -> NDArray[np.float64]:
    """A number from 0 to 1 for each image, from its content and the seed alone (SplitMix64)."""
    salt = np.frombuffer(hashlib.sha256(b"%d" % seed).digest(), "<u8")[0]
    bits = identities.astype(np.uint64) + salt
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits >> np.uint64(11)) / 2**53


def _places(
    identities: Identities,
    labels: NDArray[np.int64],
    lots: NDArray[np.float64],
    missing: list[str],
    seen: Seen,
    val_share: float,
) -> NDArray[np.int64]:
    """Each training image's split, as a position in `SPLITS`."""
    distinct, first, copy_of = np.unique(identities, return_index=True, return_inverse=True)
    lots, places = lots[first], np.full(len(distinct), _TRAIN)
    names = ["train", *missing]
    drawn = missing if len(identities) >= HELD_ONE_IN else []
    for name in drawn:
        share = val_share if name == "val" else 1 / HELD_ONE_IN
        # In steps, since a share that followed the number of images would move some at each change.
        while share * len(distinct) > _MAX_HELD_IMAGES:
            share /= 2
        places[(lots - _FIRST_LOT[name]) % 1 < share] = SPLITS.index(name)
    is_free = np.ones(len(distinct), bool)
    for name in names:
        is_seen = np.isin(distinct, getattr(seen, name))
        places[is_seen], is_free[is_seen] = SPLITS.index(name), False

    classes, images = np.divmod(np.unique(labels * len(distinct) + copy_of), len(distinct))
    for members in np.split(images, np.flatnonzero(np.diff(classes)) + 1) if drawn else ():
        for name in names if len(members) >= len(names) else ["train"]:
            _ensure(name, members, places, is_free, lots)
    return places[copy_of]


def _ensure(
    split: str,
    members: Rows,
    places: NDArray[np.int64],
    is_free: NDArray[np.bool_],
    lots: NDArray[np.float64],
) -> None:
    """If the split has none of a class's `members`, move the one that missed it most narrowly."""
    own, place = places[members], SPLITS.index(split)
    if place in own:
        return
    can_move = is_free[members] & ((np.bincount(own)[own] > 1) | (place == _TRAIN))
    if len(candidates := members[can_move]):
        chosen = candidates[np.argmin((lots[candidates] - _FIRST_LOT[split]) % 1)]
        places[chosen], is_free[chosen] = place, False


def _mostly_in_place(rows: Rows) -> Rows:
    """The last of these ascending rows fill the gaps, so that few must move to make one array."""
    arranged = np.arange(len(rows))
    arranged[~np.isin(arranged, rows)] = rows[rows >= len(rows)]
    return arranged


def _stratified(labels: NDArray[np.int64], count: int, seed: int) -> tuple[Rows, Rows]:
    order = np.random.default_rng(seed).permutation(len(labels))
    labels = labels[order]
    sizes = np.bincount(labels)
    by_class = np.argsort(labels, kind="stable")
    rank = np.empty_like(order)
    rank[by_class] = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # Taking the images that come earliest within their own class takes from all classes evenly.
    is_held = np.zeros(len(labels), dtype=bool)
    is_held[np.argsort((rank + 0.5) / sizes[labels], kind="stable")[:count]] = True
    return np.sort(order[~is_held]), order[is_held]

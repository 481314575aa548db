"""Which images a network has trained on, and which were held out from it."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Identities = NDArray[np.int64]
"""One for each image: a hash of its decoded content, which its copies share."""

_PREFIX = "seen."


def _none() -> Identities:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Seen:
    """An image is in one split at most: train if it was ever trained on, else test, else val."""

    train: Identities = field(default_factory=_none)
    val: Identities = field(default_factory=_none)
    test: Identities = field(default_factory=_none)

    def __post_init__(self) -> None:
        taken = _none()
        for name in ("train", "test", "val"):
            own = np.setdiff1d(getattr(self, name), taken)
            object.__setattr__(self, name, own)
            taken = np.concatenate([taken, own])

    def __or__(self, other: Seen | None) -> Seen:
        if other is None:
            return self
        return Seen(
            **{name: np.concatenate([own, vars(other)[name]]) for name, own in vars(self).items()}
        )

    @property
    def held_out(self) -> Identities:
        return np.concatenate([self.val, self.test])

    def tensors(self) -> dict[str, Tensor]:
        return {_PREFIX + name: torch.from_numpy(own) for name, own in vars(self).items()}

    @classmethod
    def take_from(cls, tensors: dict[str, Tensor]) -> Seen | None:
        """Removes from a file's tensors those that `tensors()` gave, if it has any."""
        names = [name for name in tensors if name.startswith(_PREFIX)]
        own = {name.removeprefix(_PREFIX): tensors.pop(name).numpy() for name in names}
        return cls(**own) if own else None

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(own):,} {name}" for name, own in vars(self).items())
        return f"<Seen: {counts}>"

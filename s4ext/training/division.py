"""How large a batch is, and which part of it a rank trains on."""

from __future__ import annotations

from s4ext.errors import S4Error
from s4ext.ranks import Ranks
from s4ext.training.recipe import Recipe


def divided_batch(recipe: Recipe, images: int, ranks: Ranks) -> tuple[int, slice]:
    # Mixing pairs the images of a rank with each other.
    unit = 2 if recipe.mixes else 1
    units = min(recipe.batch_size, images) // unit
    if not units:
        raise S4Error("mixup and cutmix need at least 2 images, not 1")
    if units < ranks.count:
        raise S4Error(
            f"{ranks.count} ranks need a batch of at least {ranks.count * unit} images, and it "
            f"has {units * unit}: raise batch_size, or start fewer ranks"
        )
    own = ranks.share(units)
    return units * unit, slice(own.start * unit, own.stop * unit)

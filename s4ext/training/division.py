"""How large a batch is, and which part of it a rank trains on."""

from __future__ import annotations

from s4ext.errors import S4Error
from s4ext.ranks import Ranks
from s4ext.training.recipe import Recipe


def divided_batch(recipe: Recipe, images: int, ranks: Ranks) -> tuple[int, slice]:
    size = min(recipe.batch_size, images)
    if size < ranks.count:
        needed = f"{ranks.count} ranks need a batch of at least {ranks.count} images"
        if images < ranks.count:
            raise S4Error(f"{needed}, and the training set has {images}: start fewer ranks")
        raise S4Error(f"{needed}, and it has {size}: raise batch_size, or start fewer ranks")
    own = ranks.share(size)
    return size, slice(own.start, own.stop)

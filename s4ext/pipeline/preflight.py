"""Refuses a training that is bound to fail, which for the winner's would be days later."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from s4ext.devices import total_bytes
from s4ext.errors import S4Error
from s4ext.families import Family
from s4ext.ranks import ALONE, Ranks
from s4ext.space import SearchSpace, Subnet
from s4ext.training.division import divided_batch
from s4ext.training.recipe import Recipe

# A float32 weight, its gradient and AdamW's two moments.
_TRAINING_BYTES_A_PARAMETER = 16
_GIB = 1 << 30


def check_memory(space: SearchSpace, device: torch.device) -> None:
    """The supernet's weights, which need no look at the images."""
    params, memory = int(space.family.count_params(space.largest)), total_bytes(device)
    if (needed := params * _TRAINING_BYTES_A_PARAMETER) > memory:
        raise S4Error(
            f"training the supernet's {params:,} parameters takes over {needed / _GIB:,.1f} GiB, "
            f"and {device} has {memory / _GIB:.1f} GiB. It is for {space.family.num_classes:,} "
            f"classes at {space.family.image_size} px: lower the space's largest choices"
        )


def check_batches(
    space: SearchSpace,
    device: torch.device,
    images: int,
    recipes: Mapping[str, Recipe],
    ranks: Ranks = ALONE,
) -> None:
    """Each section's recipe, "train" or "retrain", on so many training images."""
    for section, recipe in recipes.items():
        try:
            _, own = divided_batch(recipe, images, ranks)
        except S4Error as error:
            raise S4Error(f"{section}: {error}") from None
        batch = own.stop - own.start
        # The winner is not known yet, and may be this small.
        subnet = space.largest if section == "train" else space.smallest
        needed, memory = batch * least_kept_bytes(space.family, subnet), total_bytes(device)
        if needed > memory:
            raise S4Error(
                f"a training step on {batch:,} images takes over {needed / _GIB:,.1f} GiB at "
                f"{space.family.image_size} px, and {device} has {memory / _GIB:.1f} GiB: set a "
                f"lower {section}.batch_size or family.image_size"
            )


def least_kept_bytes(family: Family, subnet: Subnet) -> int:
    """A floor on what one image holds until the backward pass: itself, and each step's output."""
    outputs = sum(step.output_elements for step in family.steps(subnet) if step.params)
    pixels = family.in_chans * family.image_size**2
    return pixels * torch.float32.itemsize + outputs * torch.bfloat16.itemsize

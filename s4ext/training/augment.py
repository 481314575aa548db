"""Augmentation of whole batches on their device. Nothing here waits for a GPU."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from timm.data import Mixup
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from s4ext.training.recipe import Recipe

_MAX_LOG_ASPECT = math.log(4 / 3)


class Augmentation:
    """Gives augmented images, with their labels or, when mixing, each class's share."""

    def __init__(self, recipe: Recipe, num_classes: int, device: torch.device) -> None:
        self._recipe = recipe
        self._erase = RandomErasing(recipe.erasing, mode="pixel", device=device)
        self._mix = Mixup(recipe.mixup, recipe.cutmix, label_smoothing=0, num_classes=num_classes)

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        recipe, given = self._recipe, images
        if recipe.min_crop_area < 1:
            images = crop_and_resize(images, recipe.min_crop_area)
        if pixels := round(recipe.shift * images.shape[-1]):
            images = shift(images, pixels)
        if recipe.flip:
            images = flip(images)
        # timm writes in place, and these may be the caller's own images.
        if images is given and (recipe.erasing or recipe.mixes):
            images = images.clone()
        if recipe.erasing:
            images = self._erase(images)
        return self._mix(images, labels) if recipe.mixes else (images, labels)


def flip(images: Tensor) -> Tensor:
    """Mirror each image with probability one half."""
    mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(mirrored, images.flip(-1), images)


def shift(images: Tensor, pixels: int) -> Tensor:
    """Move each image by up to so many pixels each way. Zero, the mean colour, fills the gap."""
    count, _, height, width = images.shape
    windows = F.pad(images, (pixels,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * pixels + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, top, left]


def crop_and_resize(images: Tensor, min_area: float) -> Tensor:
    """Enlarge a random box of each image, with an aspect ratio from 3:4 to 4:3, to full size."""
    draws = torch.rand(4, len(images), device=images.device)
    area = min_area + (1 - min_area) * draws[0]
    aspect = torch.exp(_MAX_LOG_ASPECT * (2 * draws[1] - 1))
    extent = torch.stack([area * aspect, area / aspect], dim=1).sqrt().clamp(max=1)
    centre = (1 - extent) * (2 * draws[2:].T - 1)
    boxes = torch.cat([torch.diag_embed(extent), centre[..., None]], dim=2)
    grid = F.affine_grid(boxes, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)

"""Augmentation of whole batches on their device. Nothing here waits for a GPU.

Each image gets its own draws. Those that take some logic are made on the host, from NumPy's global
generator, and sent ahead.
"""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.data.source import to_device
from s4ext.supernet.network import Network
from s4ext.training.crops import Floats, drawn_sizes, first_fitting, random_boxes, resized_crops
from s4ext.training.rand_augment import rand_augment, rand_augment_floats
from s4ext.training.recipe import Recipe

_ERASED_AREA = (0.02, 1 / 3)
_ERASED_MAX_ASPECT = 1 / 0.3


class Augmentation:
    """Gives a network's float32 input, with the labels or, when mixing, each class's share."""

    def __init__(self, recipe: Recipe, network: Network, device: torch.device) -> None:
        self._recipe, self._network = recipe, network
        self._mean_colour = 255 * torch.tensor(network.preprocessing.mean, device=device)

    def __call__(
        self, images: Tensor, labels: Tensor, aspects: Floats | None = None
    ) -> tuple[Tensor, Tensor]:
        """`aspects` holds each original's width / height, if the images were squashed."""
        recipe, network = self._recipe, self._network
        network.check_images(images)
        is_normalised = images.is_floating_point()
        images = self._from_floats(images) if is_normalised else self._from_bytes(images, aspects)
        if pixels := round(recipe.shift * images.shape[-1]):
            images = shift(images, pixels)
        # RandAugment favours neither side, so mirroring after it is as good as before.
        if recipe.flip:
            images = flip(images)
        if recipe.erasing:
            images = erase(images, recipe.erasing)
        if not recipe.mixes:
            return images, labels
        classes = torch.arange(network.family.num_classes, device=labels.device)
        return mix(images, (labels[:, None] == classes).float(), recipe.mixup, recipe.cutmix)

    def _from_bytes(self, images: Tensor, aspects: Floats | None) -> Tensor:
        recipe, preprocessing = self._recipe, self._network.preprocessing
        if recipe.crops:
            pixels = self._cropped(images, aspects).clamp_(0, 255)
        else:
            pixels = preprocessing.fitted(images)
        if recipe.rand_augment:
            pixels = pixels.round().byte() if pixels.is_floating_point() else pixels
            pixels = rand_augment(pixels, recipe.rand_augment, self._mean_colour[:, None, None])
        return preprocessing.normalised(pixels)

    def _from_floats(self, images: Tensor) -> Tensor:
        recipe = self._recipe
        images = self._cropped(images, None) if recipe.crops else images.float()
        return rand_augment_floats(images, recipe.rand_augment) if recipe.rand_augment else images

    def _cropped(self, images: Tensor, aspects: Floats | None) -> Tensor:
        count, _, height, width = images.shape
        aspects = np.full(count, width / height) if aspects is None else aspects
        boxes = random_boxes(aspects, self._recipe.min_crop_area)
        return resized_crops(images, boxes, self._network.family.image_size)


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


def erase(images: Tensor, probability: float) -> Tensor:
    """Fill a box of each normalised image with noise, with this probability."""
    count, sides = len(images), np.array(images.shape[2:])[:, None]
    low, high = (share * sides.prod() for share in _ERASED_AREA)
    sizes = drawn_sizes(count, low, high, _ERASED_MAX_ASPECT).round()
    chosen = np.random.random(count) < probability
    size = first_fitting(sizes, chosen & (sizes < sides[:, None]).all(0), 0)
    start = np.random.randint(sides - size.astype(int) + 1)
    erased = np.flatnonzero(size[0])
    rows = to_device(torch.from_numpy(erased), images.device)
    own = images[rows]
    inside = _inside(start[:, erased], (start + size)[:, erased], own)
    return images.index_copy(0, rows, torch.where(inside, torch.randn_like(own), own))


def mix(images: Tensor, targets: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """Blend each image with the one before it, or paste in a box of that. 0 turns a way off."""
    count, sides = len(images), np.array(images.shape[2:])[:, None]
    cuts = np.random.random(count) < bool(cutmix) / (bool(mixup) + bool(cutmix))
    alpha = np.where(cuts, cutmix, mixup)
    share = np.random.beta(alpha, alpha)
    size = np.floor(sides * np.sqrt(share)) * cuts
    corner = np.random.randint(sides, size=(2, count)) - size // 2
    start, end = corner.clip(0, sides), (corner + size).clip(0, sides)
    shares = np.stack([share * ~cuts, (end - start).prod(0) / sides.prod()])
    blended, pasted = to_device(torch.from_numpy(shares).float(), images.device)
    weight = blended.view(-1, 1, 1, 1) + _inside(start, end, images)
    mixed_targets = targets.lerp(targets.roll(1, 0), (blended + pasted)[:, None])
    return images.lerp(images.roll(1, 0), weight), mixed_targets


def _inside(start: np.ndarray, end: np.ndarray, images: Tensor) -> Tensor:
    """[image, 1, height, width] of bool, from corners of shape [down and across, image]."""
    corners = to_device(torch.from_numpy(np.concatenate([start, end])).long(), images.device)
    top, left, bottom, right = corners[:, :, None, None, None]
    y, x = (torch.arange(side, device=images.device) for side in images.shape[2:])
    return ((top <= y[:, None]) & (y[:, None] < bottom)) & ((left <= x) & (x < right))

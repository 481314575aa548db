"""Checks the samples and batches that callers hold, and finds their datasets' class names."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from s4ext.data.shard import IMAGE_KEYS, LABEL_KEYS
from s4ext.data.target import Target
from s4ext.errors import NoLabelsError, S4Error

Batch = tuple[Tensor, Tensor]
"""Images of shape [images, channels, height, width], uint8 or float, and their int64 labels."""

PREPARED_KEY = "pixel_values"
"""Where Hugging Face's image processors put their result."""


def image_and_label(sample: Any, labelled: bool = True, prepared: bool = True) -> tuple[Any, Any]:
    """From a pair, or from a dict as Hugging Face's datasets give. A batch may stand for a sample.

    Unless `labelled`, an image alone will do, and the label is None. Where a dict has both a
    picture and its `pixel_values`, `prepared` picks the latter.
    """
    if isinstance(sample, Mapping):
        keys = (PREPARED_KEY, *IMAGE_KEYS) if prepared else (*IMAGE_KEYS, PREPARED_KEY)
        images, labels = ([sample[k] for k in own if k in sample] for own in (keys, LABEL_KEYS))
        if not images or (labelled and not labels):
            raise (NoLabelsError if images and len(images) == len(sample) else S4Error)(
                f"each sample needs the keys image and label, or {PREPARED_KEY} and labels, "
                f"and has {list(sample)}"
            )
        return images[0], labels[0] if labelled else None
    if not labelled:
        return sample[0] if isinstance(sample, tuple | list) and sample else sample, None
    if not isinstance(sample, tuple | list):
        raise NoLabelsError(f"each sample must be (image, label), not {type(sample).__name__}")
    if len(sample) != 2:
        raise S4Error(f"each sample must be (image, label), not {len(sample)} values")
    return sample[0], sample[1]


def collate(samples: Sequence[Any], target: Target, labelled: bool) -> Batch:
    batches = []
    for sample in samples:
        image, label = image_and_label(sample, labelled)
        if hasattr(image, "getbands"):
            from s4ext.data.pixels import to_pixels, upright

            image = to_pixels(upright(image), target)
        image = as_tensor(image, "an image")
        # An image processor gives one image as a batch of one.
        image = image if image.dim() == 4 and len(image) == 1 else image[None]
        batches.append((image, as_tensor(label if labelled else 0, "a label")[None]))
    return joined(batches)


def joined(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    images, labels = zip(*batches, strict=True)
    kinds = dict.fromkeys(f"{part.dtype} {list(part.shape[1:])}" for part in images)
    if len(kinds) > 1:
        raise S4Error(f"images must share one type and shape, not {' and '.join(list(kinds)[:2])}")
    return torch.cat(images), torch.cat(labels)


def checked_batch(batch: Any, labelled: bool) -> Batch:
    """Images without labels get zeros."""
    images, labels = image_and_label(batch, labelled)
    images = as_tensor(images, "images")
    if images.dim() != 4:
        raise S4Error(
            f"images must have the shape [images, channels, height, width], not {[*images.shape]}"
        )
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise S4Error(f"images must be uint8, or floats once normalised, not {images.dtype}")
    if not labelled:
        return images, images.new_zeros(len(images), dtype=torch.int64)
    labels = as_tensor(labels, "labels")
    if labels.dim() != 1:
        raise S4Error(f"labels must be one number an image, not of shape {list(labels.shape)}")
    if len(images) != len(labels):
        raise S4Error(f"there are {len(images)} images but {len(labels)} labels")
    check_not_empty(len(labels))
    if labels.is_floating_point() or labels.is_complex():
        raise S4Error(f"labels must be integers, not {labels.dtype} such as {labels[0].item()}")
    return images, labels.long()


def declared_names(dataset: Any) -> tuple[str, ...] | None:
    """The classes that a dataset's labels count along, where torchvision and Hugging Face say."""
    if isinstance(dataset, Subset):
        return declared_names(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return _shared_names([declared_names(part) for part in dataset.datasets])
    if getattr(dataset, "target_transform", None) is not None:
        return None
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        column = next((features[key] for key in LABEL_KEYS if key in features), None)
        names = getattr(column, "names", None)
    else:
        names = getattr(dataset, "classes", getattr(dataset, "class_names", None))
    if not isinstance(names, list | tuple | np.ndarray) or not len(names):
        return None
    # torchvision's ImageNet gives each class as a tuple of synonyms.
    if isinstance(names[0], tuple):
        return tuple(map(", ".join, names))
    # Overriding `find_classes` is how a few folders are given the numbers of a larger set.
    numbers = getattr(dataset, "class_to_idx", None)
    if isinstance(numbers, Mapping) and any(numbers.get(n, i) != i for i, n in enumerate(names)):
        return None
    return tuple(map(str, names))


def _shared_names(lists: list[tuple[str, ...] | None]) -> tuple[str, ...] | None:
    named = [names for names in lists if names]
    longest = max(named, key=len, default=())
    if any(names != longest[: len(names)] for names in named):
        raise S4Error(
            "the parts of the ConcatDataset list their classes differently, so one label would "
            "mean two classes: give every part the same list"
        )
    return longest if len(named) == len(lists) else None


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        with warnings.catch_warnings():
            # Nothing here writes to it, and a copy of a mapped file might not fit in memory.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            array = np.asarray(value)
            return torch.from_numpy(np.asarray(array, array.dtype.newbyteorder("="), "C"))
    except (TypeError, ValueError):
        raise S4Error(f"{name} must be numeric, not {value!r:.60}") from None


def check_not_empty(count: int) -> None:
    if not count:
        raise S4Error("the data holds 0 images")

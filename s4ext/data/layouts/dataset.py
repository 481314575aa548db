"""Reads any `Dataset` in one pass, since a sample may be slow to make, or differ each time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from s4ext.data.layouts.split_names import split_called
from s4ext.data.pixels import DAMAGE, as_integers, channels_first, white_of
from s4ext.data.samples import declared_names, image_and_label
from s4ext.data.shard import Shard, labels_and_names
from s4ext.data.spool import Spool
from s4ext.data.target import Target
from s4ext.errors import NoLabelsError, S4Error


def read_datasets(data: Any, target: Target, labelled: bool) -> dict[str, list[Shard]]:
    """`data` is one dataset, for training, or a dict from splits to datasets."""
    datasets = data if isinstance(data, Mapping) else {"train": data}
    splits = [split_called(str(key)) for key in datasets]
    if not splits or None in splits or len(set(splits)) < len(splits):
        raise S4Error(f"a dict of datasets has the keys train, val or test, not {list(datasets)}")
    return {
        str(split): [_shard(f"the {split} dataset", dataset, target, labelled)]
        for split, dataset in zip(splits, datasets.values(), strict=True)
    }


def _shard(name: str, dataset: Any, target: Target, labelled: bool) -> Shard:
    samples = _samples(dataset)
    spool, values, whites = Spool(name, target), list[Any](), set[int]()
    try:
        for sample in samples:
            image, label = image_and_label(sample, labelled, prepared=False)
            if not isinstance(image, Image.Image):
                array = channels_first(_array(image), "its image")
                whites.add(white := white_of(array.dtype, array, "its pixels"))
                if len(whites) > 1:
                    raise S4Error("its pixels have another scale than earlier ones: give uint8")
                image = as_integers(array, white)
            spool.add(image)
            values.append(_array(label if labelled else 0))
    except DAMAGE as error:
        kind = NoLabelsError if isinstance(error, NoLabelsError) and not values else S4Error
        raise kind(f"{name}, sample {len(values)}: {error}") from error
    if len({value.shape for value in values}) != 1:
        raise S4Error(f"{name} must hold at least one image, and one label for each")
    labels, names = labels_and_names(np.stack(values), declared_names(dataset), name)
    return Shard(name, labels, names, spool.images, spool.version, spool.originals())


def _samples(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    starts_with_array = isinstance(dataset, tuple | list) and dataset and _is_array(dataset[0])
    # Arrays that all have as many axes are single images.
    if starts_with_array and any(getattr(x, "ndim", 1) != dataset[0].ndim for x in dataset):
        if len(dataset) != 2 or len(dataset[0]) != len(dataset[1]):
            raise S4Error("arrays must be (images, labels), with one label for each image")
        return zip(*dataset, strict=True)
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexable or isinstance(dataset, str | bytes | Mapping):
        fix = ": pass its .dataset" if isinstance(dataset, DataLoader) else ""
        raise S4Error(
            "the data must be a path, a Dataset, (images, labels), or a dict from splits to the "
            f"last two, not {type(dataset).__name__}{fix}"
        )
    return (dataset[index] for index in range(len(dataset)))


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)

"""Makes a source of images in whatever form the caller holds them."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from s4ext.data.loaders import DatasetSource, from_loader, read_once
from s4ext.data.reader import Reader
from s4ext.data.samples import PREPARED_KEY, collate, declared_names
from s4ext.data.scale import ScaleCheck
from s4ext.data.shard import IMAGE_KEYS
from s4ext.data.source import ImageSource, TensorSource
from s4ext.data.target import Target
from s4ext.errors import S4Error
from s4ext.preprocessing import Preprocessing
from s4ext.seen import Seen


def as_source(
    data: Any,
    *,
    num_classes: int | None = None,
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    seen: Seen | None = None,
    labelled: bool = True,
    training: bool = False,
) -> ImageSource:
    """Wrap `(images, labels)`, a dict batch, a `Dataset`, a `DataLoader` or a split of `load_data`.

    Args:
        num_classes: labels are checked against it: at once if they are in memory, and else as
            they are read.
        preprocessing: a network's, which PIL images are fitted to. Tensors stay as they are. A
            split of `load_data` that has another geometry is decoded again.
        class_names: a network's. If the data names its classes too, its labels are renumbered.
        seen: a supernet's. A held-out split with images that it trained on is refused.
        labelled: False also takes images alone, and leaves any labels unread.
        training: epochs follow a loader's sampler, if that picks other images at each pass.

    An iterable dataset has no positions, so it is read once and kept.
    """
    if labelled and isinstance(data, ImageSource) and data.class_names == ():
        raise S4Error("these images were loaded without labels, and this needs them")
    if labelled and not training:
        _check_unseen(data, seen, preprocessing)
    target = Target.of(preprocessing) if preprocessing else Target()
    if preprocessing:
        # A network that trains takes on the levels of its images.
        data = _fitted(data, replace(preprocessing, levels=None) if training else preprocessing)
    if isinstance(data, ImageSource) and not isinstance(data, TensorSource):
        return data
    dataset = data.dataset if isinstance(data, DataLoader) else data
    own = declared_names(dataset) if labelled else None
    reader = Reader(own, num_classes, class_names, labelled, ScaleCheck(preprocessing))
    collate_fn = partial(collate, target=target, labelled=labelled)
    if isinstance(data, TensorSource):
        return _from_tensors(data, reader, labelled, training)
    if isinstance(data, DataLoader):
        return from_loader(data, collate_fn, reader, training)
    if isinstance(data, IterableDataset):
        return read_once((collate_fn([sample]) for sample in data), reader)
    if _is_batch(data, labelled):
        return TensorSource(*reader(data), reader.class_names)
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if indexable and not isinstance(data, str | bytes | Mapping | Tensor | np.ndarray):
        return DatasetSource(data, torch.arange(len(data)), collate_fn, reader)
    raise S4Error(
        f"data must be {'' if labelled else 'images, '}(images, labels), a Dataset, a DataLoader, "
        f"or .train, .val or .test of load_data(path), not {type(data).__name__}"
    )


def _check_unseen(data: Any, seen: Seen | None, preprocessing: Preprocessing | None) -> None:
    while isinstance(data, Subset | DataLoader):
        data = data.dataset
    if not isinstance(data, ImageSource) or data.drawn is None or data.seen is None:
        return
    if not seen:
        if preprocessing and Target.of(preprocessing).is_format_1 and data.is_drawn_unlike_format_1:
            raise S4Error(
                "a network of format 1 held out other images, and may have trained on these: pass "
                "preprocessing=network.preprocessing, and the seed that it had, to load_data"
            )
        return
    is_trained = np.isin(data.drawn, seen.train)
    # A caller who trained on this very split knows of it.
    is_meant = is_trained.all() and np.isin(seen.held_out, data.seen.held_out).all()
    if is_trained.any() and not is_meant:
        raise S4Error(
            f"the supernet has trained on {is_trained.sum():,} of these {len(data):,} held-out "
            "images, which would flatter its scores: pass seen=supernet.seen to load_data"
        )


def _fitted(data: Any, preprocessing: Preprocessing) -> Any:
    if isinstance(data, ImageSource):
        return data.fitted_to(preprocessing)
    if isinstance(data, Subset | DataLoader):
        inner = _fitted(data.dataset, preprocessing)
        if inner is not data.dataset:
            data = copy.copy(data)
            vars(data)["dataset"] = inner  # A loader refuses the assignment.
    return data


def _is_batch(data: Any, labelled: bool) -> bool:
    arrays = Tensor | np.ndarray
    if isinstance(data, Mapping):
        return any(key in data for key in (PREPARED_KEY, *IMAGE_KEYS))
    if isinstance(data, tuple | list) and data and isinstance(data[0], arrays):
        # Without labels, it may as well be a list of single images.
        is_pair = len(data) == 2 and getattr(data[1], "ndim", 1) < 3
        return labelled or (data[0].ndim == 4 and (is_pair or len(data) == 1))
    return not labelled and isinstance(data, arrays)


def _from_tensors(
    source: TensorSource, reader: Reader, labelled: bool, training: bool
) -> TensorSource:
    """The same object if its labels stay, since kept features are looked up by it."""
    if not labelled:
        source = copy.copy(source)
        source.labels, source.class_names = torch.zeros_like(source.labels), None
        return source
    # The evaluator checks labels on a GPU itself, without waiting for it.
    if not (reader.renumbers or training or source.labels.is_cpu):
        return source
    if (labels := reader.labels(source.labels)) is not source.labels:
        source = copy.copy(source)
        source.labels, source.class_names = labels, reader.class_names
    return source

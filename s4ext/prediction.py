"""Classifies image files, a batch at a time."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from s4ext.data.decode import pixels_of
from s4ext.data.layouts.detect import unpacked
from s4ext.data.layouts.listing import NOTE_ENDING, UNREAD, Listing, Parts
from s4ext.data.target import Target
from s4ext.errors import S4Error
from s4ext.supernet import Model

BATCH_SIZE = 32

_File = tuple[Listing, Parts]


@dataclass(frozen=True)
class Prediction:
    """A file's likeliest classes with their probabilities, or else why it cannot be read."""

    image: str
    classes: list[tuple[str, float]]
    problem: str | None = None


def predictions(model: Model, paths: Iterable[Path], top: int) -> Iterator[Prediction]:
    """For image files, and for the images of folders and zips at any depth, in that order."""
    if model.family.outputs_features:
        raise S4Error(
            "this model is a backbone: it gives features, and has no classes to predict. "
            "'s4ext shrink' gives it a classifier if the images have labels"
        )
    # Before the first prediction, so that a mistyped path costs no work.
    return _predictions(model, iter([file for path in paths for file in _files(path)]), top)


def _files(path: Path) -> list[_File]:
    if not path.exists():
        raise S4Error(f"{path} does not exist: name image files, folders or zips")
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return [(Listing(path.parent, []), (path.name,))]
    listing = unpacked(Listing.of(path) if path.is_dir() else Listing.of_zip(path))
    others = (parts for parts in listing.files if not listing.is_image(parts))
    listing.leave_out([parts for parts in others if not NOTE_ENDING.search(parts[-1])], UNREAD)
    if not listing.images:
        raise S4Error(f"{path} holds no images")
    return [(listing, parts) for parts in listing.images]


def _predictions(model: Model, files: Iterator[_File], top: int) -> Iterator[Prediction]:
    read = partial(_read, target=Target.of(model.preprocessing))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        while batch := list(islice(files, BATCH_SIZE)):
            found = list(pool.map(read, batch))
            likeliest = _likeliest(model, [each for each in found if isinstance(each, Tensor)], top)
            for (listing, parts), each in zip(batch, found, strict=True):
                name = os.path.normpath(str(listing.file(parts)))
                is_read = isinstance(each, Tensor)
                yield (
                    Prediction(name, next(likeliest))
                    if is_read
                    else Prediction(name, [], str(each))
                )


def _read(file: _File, target: Target) -> Tensor | str:
    listing, parts = file
    try:
        return torch.from_numpy(pixels_of(listing.stored(parts), target))
    except S4Error as error:
        return str(error)


def _likeliest(model: Model, images: list[Tensor], top: int) -> Iterator[list[tuple[str, float]]]:
    with torch.inference_mode():
        logits = model(torch.stack(images).to(next(model.parameters()).device))
    if not logits.isfinite().all():
        raise S4Error("the model's outputs are not finite: its weights are damaged, or diverged")
    names = model.class_names or list(map(str, range(logits.shape[1])))
    shares, classes = logits.float().softmax(1).topk(min(top, len(names)))
    for own, numbers in zip(shares.tolist(), classes.tolist(), strict=True):
        yield [(names[number], share) for number, share in zip(numbers, own, strict=True)]

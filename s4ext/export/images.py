"""The images that calibrate an int8 file and those that score it, which are never the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from s4ext.data import Data, load_data
from s4ext.data.source import TensorSource
from s4ext.data.split import Split
from s4ext.errors import S4Error
from s4ext.preprocessing import Preprocessing
from s4ext.supernet import Model

CALIBRATING = 32
_PATTERNS = 16


@dataclass(frozen=True)
class Images:
    """Real ones come from a `split` of the data. Without it they are made-up patterns."""

    source: TensorSource
    split: str | None
    has_features: bool
    """The model gives features, and no classes."""
    fitting: Preprocessing | None
    """For a file that does not resize."""

    @property
    def real(self) -> int:
        return len(self.source) if self.split else 0

    @property
    def is_labelled(self) -> bool:
        return bool(self.source.class_names) and not self.has_features

    def batches(self, size: int) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.int64]]]:
        for start in range(0, len(self.source), size):
            pixels, labels = self.source.read(slice(start, start + size))
            if self.fitting:
                pixels = self.fitting.fitted(pixels).float().round().byte()
            yield pixels.contiguous().numpy(), labels.numpy()


def images_for(model: Model, data: Any, most: int, resize: bool) -> tuple[Images, Images]:
    """Those that calibrate, and up to the `most` that are scored. `data` is `export_model`'s."""
    family, preprocessing = model.family, model.preprocessing
    if not isinstance(data, Data | None):
        labelled = False if family.outputs_features else None
        names = model.class_names
        data = load_data(data, preprocessing=preprocessing, class_names=names, labelled=labelled)

    def images(split: str | None, count: int, seed: int) -> Images:
        source: TensorSource
        if split:
            source = _some(data.splits[split], count).fitted_to(preprocessing)
        else:
            source = _patterns(preprocessing, seed)
        return Images(source, split, family.outputs_features, None if resize else preprocessing)

    if data is None:
        return images(None, 0, 0), images(None, 0, 1)
    _check_fits(model, data)
    scored = "val" if "val" in data.splits and "test" not in data.splits else "test"
    getattr(data, scored)  # It says why a split is missing.
    training = "train" if "train" in data.splits else None
    return images(training, CALIBRATING, 0), images(scored, most, 1)


def _check_fits(model: Model, data: Data) -> None:
    family, names = model.family, data.class_names
    fix = "pass the model's preprocessing and class_names to load_data"
    if data.channels != family.in_chans:
        raise S4Error(f"the model takes {family.in_chans} channels, not {data.channels}: {fix}")
    if not names or family.outputs_features:
        return
    if len(names) != family.num_classes:
        raise S4Error(
            f"the model has {family.num_classes:,} classes, and the data has {len(names):,}: pass "
            "data with the model's classes"
        )
    if model.class_names not in (None, names):
        raise S4Error(f"the data's classes are not the model's, in its order: {fix}")


def _some(split: Split, count: int) -> Split:
    """Drawn, since a split may be in the order of its classes."""
    return split.take(np.sort(np.random.default_rng(0).permutation(len(split))[:count]))


def _patterns(preprocessing: Preprocessing, seed: int) -> TensorSource:
    """Noise at every scale from the whole image down, as photographs have."""
    generator, side = torch.Generator().manual_seed(seed), preprocessing.resized_side
    shape = _PATTERNS, len(preprocessing.mean)

    def noise(cells: int) -> Tensor:
        coarse = torch.randn(*shape, cells, cells, generator=generator)
        strengths = torch.rand(_PATTERNS, 1, 1, 1, generator=generator)
        return strengths * F.interpolate(coarse, (side, side), mode="bilinear")

    summed = torch.stack([noise(1 << octave) for octave in range(side.bit_length())]).sum(0)
    pixels = (255 * summed.sigmoid()).byte()
    return TensorSource(pixels, torch.full((_PATTERNS,), -1))

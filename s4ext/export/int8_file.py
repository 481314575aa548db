"""An int8 ONNX file from the float one: it is calibrated, written and compared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from onnxscript import ir

from s4ext.export.comparison import compared
from s4ext.export.images import Images
from s4ext.export.int8 import quantise
from s4ext.export.layers import Floats, layers_of
from s4ext.export.onnx_file import open_session
from s4ext.export.program import INPUT

_TOKENS_AN_IMAGE = 16


def write_int8(
    converted: torch.onnx.ONNXProgram,
    float_file: Path,
    path: Path,
    images: tuple[Images, Images],
    on_progress: Callable[[int, int], object],
) -> dict[str, Any]:
    """Changes `converted`, which is in `float_file`. The `images` calibrate it, and score it."""
    calibrating, scored = images
    layers = layers_of(converted.model, converted.model.graph.inputs)
    sources = list(dict.fromkeys(each.source for each in layers if each.is_linear))
    with TemporaryDirectory(dir=path.parent) as folder:
        samples = _sampled(converted, sources, calibrating, Path(folder, float_file.name))
    quantise(converted.model, layers, samples)
    converted.save(path)
    return {"calibration_images": calibrating.real} | compared(
        float_file, path, scored, on_progress
    )


def _sampled(
    converted: torch.onnx.ONNXProgram, values: Sequence[ir.Value], images: Images, scratch: Path
) -> dict[ir.Value, Floats]:
    """Some tokens of each value, from the float graph."""
    outputs = converted.model.graph.outputs
    added = [value for value in values if not value.is_graph_output()]
    outputs.extend(added)
    converted.save(scratch)
    for _ in added:
        outputs.pop()
    session, rng = open_session(scratch), np.random.default_rng(0)
    found: dict[ir.Value, list[Floats]] = {value: [] for value in values}
    for pixels, _labels in images.batches(1) if values else ():
        arrays = session.run([value.name for value in values], {INPUT: pixels})
        for kept, array in zip(found.values(), arrays, strict=True):
            rows = array.reshape(-1, array.shape[-1])
            kept.append(rows[rng.permutation(len(rows))[:_TOKENS_AN_IMAGE]])
    return {value: np.concatenate(rows) for value, rows in found.items()}

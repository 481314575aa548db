"""Scores and times an int8 file beside the float one, and says whether it is good enough."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from s4ext.errors import S4Error
from s4ext.evaluation.timing import seconds
from s4ext.export.images import Images
from s4ext.export.onnx_file import open_session
from s4ext.export.program import INPUT

TYPES = ("fp32", "int8")

_BATCH = 8
_LEAST_CALLS, _ENOUGH_CALLS, _SECONDS = 7, 200, 2
# A warning follows the first of each pair, and a refusal the second.
_ERRORS = 0.2, 0.5
_LOSSES = 0.01, 0.05
_ENOUGH_LABELS = 500


def compared(
    float_file: Path, int8_file: Path, images: Images, on_progress: Callable[[int, int], object]
) -> dict[str, Any]:
    """The figures that docs/export.md lists."""
    paths, threads = (float_file, int8_file), torch.get_num_threads()
    sessions = [open_session(path, threads) for path in paths]
    squares, tops, labels = np.zeros(2), list[Any](), list[Any]()
    for pixels, own in images.batches(_BATCH):
        on_progress(_BATCH * len(labels), len(images.source))
        both = np.array([session.run(None, {INPUT: pixels})[0] for session in sessions], float)
        tops.append(both.argmax(-1))
        labels.append(own)
        if not images.has_features:
            # A shift of all the logits changes no probability.
            both -= both.mean(-1, keepdims=True) * (both.shape[-1] > 1)
        squares += np.square(both[1] - both[0]).sum(), np.square(both[0]).sum()
    on_progress(len(images.source), len(images.source))
    top = np.concatenate(tops, 1)
    correct = (top == np.concatenate(labels)).astype(float) if images.is_labelled else None
    times = _microseconds(sessions, next(images.batches(1))[0])
    has_classes = images.split and not images.has_features
    files = {
        name: {
            "accuracy": None if correct is None else correct[place].mean().item(),
            "microseconds": times[place],
            "bytes": sum(each.stat().st_size for each in path.parent.glob(f"{path.name}*")),
        }
        for place, (name, path) in enumerate(zip(TYPES, paths, strict=True))
    }
    return files | {
        "split": images.split,
        "images": images.real,
        "threads": threads,
        "error": math.sqrt(squares[0] / max(squares[1], 1e-60)),
        "agreement": (top[0] == top[1]).mean().item() if has_classes else None,
        "standard_error": None
        if correct is None
        else (correct[1] - correct[0]).std().item() / math.sqrt(images.real),
    }


def _microseconds(sessions: Sequence[Any], pixels: Any) -> list[int]:
    """The lower quartile of calls in turns, so that noise meets both alike."""
    calls = [partial(session.run, None, {INPUT: pixels}) for session in sessions]
    rounds: list[list[float]] = []
    while len(rounds) < _LEAST_CALLS or (len(rounds) < _ENOUGH_CALLS and np.sum(rounds) < _SECONDS):
        rounds.append([seconds(call, torch.device("cpu")) for call in calls])
    return [max(round(1e6 * each), 1) for each in np.quantile(rounds, 0.25, axis=0)]


def check_usable(figures: Mapping[str, Any]) -> None:
    if harm := _harm(figures, _ERRORS[1], _LOSSES[1]):
        raise S4Error(f"{harm}. Nothing was written: export without int8")


def warnings_about(figures: Mapping[str, Any]) -> Iterator[str]:
    # Tokens that merge in another way move the outputs far more than the accuracy.
    is_scored = figures["int8"]["accuracy"] is not None and figures["images"] >= _ENOUGH_LABELS
    if harm := _harm(figures, math.inf if is_scored else _ERRORS[0], _LOSSES[0]):
        yield f"{harm}: prefer the float file"
    if not figures["images"]:
        yield (
            "the int8 file's accuracy was not measured, and it was calibrated on made-up patterns: "
            "pass images as --data (data= in Python)"
        )


def _harm(figures: Mapping[str, Any], most_error: float, most_loss: float) -> str | None:
    before, after = (figures[name]["accuracy"] for name in TYPES)
    # A few images of a small split may change by chance.
    if before is not None and before - after > max(most_loss, 2 * figures["standard_error"]):
        return f"int8 lowers this model's accuracy from {before:.1%} to {after:.1%}"
    if not math.isfinite(error := figures["error"]):
        return "this model's outputs in int8 or in float32 are not finite"
    if error > most_error:
        return f"int8 moves this model's outputs by {error:.0%} of their size"
    return None

"""Reads files of weights without running anything that they hold."""

from __future__ import annotations

import argparse
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.pretrained.unpickling import unpickled

# Where training scripts keep the weights, and their options. Lightning has the first of each.
_WEIGHTS_KEYS = ("state_dict", "model", "model_state_dict")
_OPTIONS_KEYS = ("hyper_parameters", "args")
# Tensors that a training module holds beside its model, such as a loss's class weights.
OF_THE_TRAINING = re.compile(r"mask_token$|(^|\.)(criterion|\w*loss\w*|\w*metric\w*)\.")
_STEM = re.compile(
    r"(.*?)(patch_embed(_super)?\.proj|embeddings\.patch_embedding(s\.projection)?)\.weight"
)


@dataclass(frozen=True)
class Checkpoint:
    """`options` are those of the training, as far as they are on record."""

    weights: dict[str, Tensor]
    options: dict[str, Any]


def read_checkpoint(path: Path) -> Checkpoint:
    """A safetensors file, whose tensors stay mapped from it, or one of `torch.save`."""
    try:
        stored = load_file(path) if path.suffix == ".safetensors" else unpickled(path)
    except OSError as error:
        raise S4Error(f"cannot read {path} as a checkpoint: {error.strerror or error}") from None
    except Exception as error:  # A damaged pickle can raise anything.
        if re.search("Unsupported (global|operand)", str(error)) and _is_pickle(path):
            raise S4Error(
                f"{path} is a checkpoint in the format before PyTorch 1.6, of which only plain "
                "weights can be read without running code: if you trust the file, load it and "
                "save it again with torch.save"
            ) from None
        raise S4Error(f"{path} is damaged, or is not a PyTorch checkpoint") from None
    return checkpoint_in(stored, str(path))


def _is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def checkpoint_in(stored: Any, origin: str) -> Checkpoint:
    """From a state dict, or from what a training script saves around one."""
    stored = stored if isinstance(stored, Mapping) else {}
    states = {key: state for key, state in stored.items() if _holds_tensors(state)}
    keys = [key for key in _WEIGHTS_KEYS if key in states][:1] or list(states)
    if len(keys) > 1:
        raise S4Error(f"{origin} has weights under {keys[0]!r} and {keys[1]!r}: save one alone")
    state = states[keys[0]] if keys else stored
    if not _holds_tensors(state):
        raise S4Error(
            f'{origin} is no state dict, and has no weights under "model" or "state_dict". If it '
            "is a whole pickled model, save its state_dict(), or pass the module"
        )
    options = {"arch": stored["arch"]} if "arch" in stored else {}
    for record in (stored.get(key) for key in _OPTIONS_KEYS):
        record = vars(record) if isinstance(record, argparse.Namespace) else record
        options |= record if isinstance(record, Mapping) else {}
    return Checkpoint({str(k): v for k, v in state.items() if isinstance(v, Tensor)}, options)


def _holds_tensors(state: Any) -> bool:
    """Named as a module's are, unlike those of a generator or a scheduler."""
    return isinstance(state, Mapping) and any(
        isinstance(value, Tensor) and "." in str(name) for name, value in state.items()
    )


def prefix_of(weights: Mapping[str, Tensor], origin: str) -> str:
    """What the modules around a ViT put before its names, such as "module." or "model.vit."."""
    prefixes = sorted(stem[1] for stem in map(_STEM.fullmatch, weights) if stem)
    if not prefixes:
        raise S4Error(f"{origin} lacks a patch embedding, so it is no model that s4ext can read")
    if len(prefixes) > 1:
        raise S4Error(f"{origin} holds ViTs under {prefixes[0]!r} and {prefixes[1]!r}: keep one")
    return prefixes[0]

"""Reads files of weights without running anything that they hold."""

from __future__ import annotations

import argparse
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from s4ext.errors import S4Error

# Where training scripts keep the weights, and their options. Lightning has the first of each.
_WEIGHTS_KEYS = ("state_dict", "model", "model_state_dict")
_OPTIONS_KEYS = ("hyper_parameters", "args")
# Tensors that a training module holds beside its model, such as a loss's class weights.
OF_THE_TRAINING = re.compile(r"mask_token$|(^|\.)(criterion|\w*loss\w*|\w*metric\w*)\.")


@dataclass(frozen=True)
class Checkpoint:
    """`options` are those of the training, as far as they are on record."""

    weights: dict[str, Tensor]
    options: dict[str, Any]


class _Skipped:
    """Stands in for an object of any class, which is neither imported nor built."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _PlainDict:
    """Stands in for a subclass of dict, such as Lightning's AttributeDict."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_checkpoint(path: Path) -> Checkpoint:
    """A safetensors file, or one of `torch.save`."""
    try:
        # Copies, since the file's own tensors are mapped from it and would change with it.
        if path.suffix == ".safetensors":
            return Checkpoint({name: value.clone() for name, value in load_file(path).items()}, {})
        stored = _unpickled(path)
    except OSError as error:
        raise S4Error(f"cannot read {path} as a checkpoint: {error.strerror or error}") from None
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        if held := re.search(r"GLOBAL (\S+)|_Skipped", str(error)):
            raise S4Error(
                f"{path} holds {f'a {held[1]}' if held[1] else 'a container of its own class'}, "
                "and only weights are loaded, since other objects can run code: if you trust the "
                "file, save its state dict alone"
            ) from None
        raise S4Error(f"{path} is damaged, or is not a PyTorch checkpoint") from None
    return checkpoint_in(stored, str(path))


def _unpickled(path: Path) -> Any:
    is_zip = zipfile.is_zipfile(path)
    others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
    stand_ins = [
        (type("_Skipped", (_PlainDict if name.lower().endswith("dict") else _Skipped,), {}), name)
        for name in others
        if name != "argparse.Namespace"
    ]
    with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
        return torch.load(path, "cpu", weights_only=True)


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
    tokens = (re.fullmatch(r"(.*?)(?:embeddings\.)?cls_token", name) for name in weights)
    prefixes = sorted(token[1] for token in tokens if token)
    if not prefixes:
        raise S4Error(f"{origin} lacks a cls_token, so it is no ViT that s4ext can start from")
    if len(prefixes) > 1:
        raise S4Error(f"{origin} holds ViTs under {prefixes[0]!r} and {prefixes[1]!r}: keep one")
    return prefixes[0]

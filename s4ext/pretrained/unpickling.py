"""Reads a file of `torch.save` without importing or calling anything that it names.

`torch.load(weights_only=True)` reads only pickle protocol 2, and refuses a whole file for one
object that it does not know, as the options and callbacks of most training scripts are.
"""

from __future__ import annotations

import argparse
import io
import pickle
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def unpickled(path: Path) -> Any:
    """Tensors, plain values and their containers. Any other object is a dict of its items."""
    if not zipfile.is_zipfile(path):
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, "cpu", weights_only=True)
    return _Unpickler(path).load()


class _Inert(dict[Any, Any]):
    """Takes whatever a pickle does to an object, and keeps only its items."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    __call__ = __setstate__ = extend = add = __init__
    __hash__ = object.__hash__  # type: ignore[assignment]


class _Namespace(_Inert):
    __setstate__ = dict.update


def _view(stored: Tensor, offset: int, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    return stored.as_strided(size, stride, offset)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": lambda *parts: _view(*parts[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, parts, *__: build(*parts),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path) -> None:
        self._file = torch.PyTorchFileReader(str(path))
        self._storages: dict[str, Tensor] = {}
        has_order = "byteorder" in self._file.get_all_records()
        if has_order and self._file.get_record("byteorder").decode() != sys.byteorder:
            raise OSError("it was written with another byte order")
        super().__init__(io.BytesIO(self._file.get_record("data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        """A new function or class each time, since a pickle can set attributes of what it gets."""
        if (key := f"{module}.{name}") in _BUILDERS:
            return lambda *parts: _BUILDERS[key](*parts)
        if module == "torch" and name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype
        return type("Skipped", (_Namespace if name == "Namespace" else _Inert,), {})

    def persistent_load(self, saved: Any) -> Tensor:
        _, dtype, key, _, count = saved
        if not (count and isinstance(dtype, torch.dtype)):
            return torch.empty(0)
        if key not in self._storages:
            stored = bytearray(self._file.get_record(f"data/{key}"))
            self._storages[key] = torch.frombuffer(stored, dtype=dtype)
        return self._storages[key]

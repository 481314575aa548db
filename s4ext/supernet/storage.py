"""A network on disk: one safetensors file whose header describes it."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from s4ext.errors import S4Error, check_format
from s4ext.families import Family
from s4ext.geometry import CENTRAL_SQUARE
from s4ext.preprocessing import Preprocessing
from s4ext.seen import Seen
from s4ext.supernet.network import Network
from s4ext.writing import replacing

FORMAT = 2
DAMAGE = (SafetensorError, json.JSONDecodeError, KeyError, TypeError)
_HEADER_KEY = "s4ext"

NetworkT = TypeVar("NetworkT", bound=Network)


def save_network(
    network: Network, path: Path, description: dict[str, Any], seen: Seen | None = None
) -> None:
    header = {"format": FORMAT, **network._description(), **description}
    tensors = network.state_dict() | (seen.tensors() if seen else {})
    save_tensors(tensors, path.expanduser(), header)


def save_tensors(tensors: dict[str, Tensor], path: Path, header: dict[str, Any]) -> None:
    """Write the file whole or not at all."""
    tensors = {name: value.contiguous() for name, value in tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(path) as unfinished:
            save_file(tensors, unfinished, {_HEADER_KEY: json.dumps(header)})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None


def load_tensors(path: Path, newest_format: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What `save_tensors` wrote. A damaged file raises one of `DAMAGE`."""
    with safe_open(path, "pt") as file:
        header = json.loads((file.metadata() or {})[_HEADER_KEY])
        check_format(path, header["format"], newest_format)
        # Copies, since the file's own tensors are mapped from it and would change with it.
        return {name: file.get_tensor(name).clone() for name in file.keys()}, header  # noqa: SIM118


def load_network(path: Path, build: Callable[..., NetworkT]) -> NetworkT:
    """`build(header, family, preprocessing, class_names)` makes the network to fill."""
    path = path.expanduser()
    if not path.is_file():
        raise S4Error(f"there is no {path.name} in {path.parent}")
    try:
        tensors, header = load_tensors(path, FORMAT)
        family = Family.from_dict(header["family"], path.parent.absolute())
        preprocessing = _preprocessing(header)
        with torch.device("meta"):
            network = build(header, family, preprocessing, header["class_names"])
        network.record_training(Seen.take_from(tensors), None)
        network.load_state_dict(tensors, assign=True)
    except (*DAMAGE, RuntimeError) as error:
        raise S4Error(f"{path} is damaged, or was not saved by s4ext: {error!r}") from None
    return network


def _preprocessing(header: dict[str, Any]) -> Preprocessing:
    stored = header["preprocessing"]
    if header["format"] == 1:
        is_default = {*stored["mean"], *stored["std"]} == {0.5}
        stored = {"geometry": CENTRAL_SQUARE, "is_assumed": is_default} | stored
    return Preprocessing(**stored)

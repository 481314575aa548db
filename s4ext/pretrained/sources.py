"""Reads a pretrained model from a name, a repository, a folder, a file or a state dict."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import timm
from huggingface_hub.errors import LocalEntryNotFoundError
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.hub import find_file, full_name, has_files, is_folder, read_json, resolve
from s4ext.pretrained import lora, timm_reader, transformers_reader
from s4ext.pretrained.conversion import from_timm_layout
from s4ext.pretrained.original import Architecture, Original, check_complete, class_names_in
from s4ext.pretrained.state_dicts import timm_layout
from s4ext.pretrained.weight_files import Checkpoint, checkpoint_in, read_checkpoint

Name = str | PathLike[str]

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_ENDINGS = (".safetensors", ".pth", ".pth.tar", ".pt", ".ckpt", ".bin")
# What training scripts call the option that names their model.
_MODEL_OPTIONS = (
    "arch",
    "architecture",
    "backbone",
    "model",
    "model_name",
    "model_name_or_path",
    "pretrained_model_name_or_path",
)


def read_source(source: Name | Mapping[str, Any], given: Name | None, origin: str) -> Original:
    """`given` names the architecture of a file or a state dict, or the base of an adapter."""
    if isinstance(source, Mapping):
        state, architecture = _of_checkpoint(checkpoint_in(source, origin), given, None, origin)
    elif (path := Path(source).expanduser()).is_file():
        state, architecture = _of_checkpoint(read_checkpoint(path), given, path.parent, origin)
    elif path.name.endswith(_ENDINGS) and not path.is_dir():
        raise S4Error(f"there is no file {path}")
    else:
        state, architecture = _of_model(_whole_name(source), given, origin)
    check_complete(state, architecture, origin)
    return from_timm_layout(state, architecture, origin)


def _whole_name(source: Name) -> str:
    is_path = isinstance(source, PathLike)
    name = str(Path(source).expanduser().absolute()) if is_path else str(source)
    # timm alone knows how to fetch a revision.
    return name if "@" in name and ":" in name else full_name(name.removeprefix("local-dir:"))


def _of_model(name: str, given: Name | None, origin: str) -> tuple[dict[str, Tensor], Architecture]:
    if has_files(name) and (adapter := _adapter_config(name)):
        return _of_adapter(name, adapter, given, origin)
    # First, so that nothing is downloaded only to be refused.
    architecture = _described(name if given is None else _whole_name(given))
    weights = _weights(name, _WEIGHTS)
    return timm_layout(weights, architecture, origin), architecture


def _of_checkpoint(
    checkpoint: Checkpoint, given: Name | None, folder: Path | None, origin: str
) -> tuple[dict[str, Tensor], Architecture]:
    if given is None and folder:
        beside = read_json(_whole_name(folder), _CONFIG)
        given = folder if beside.keys() & {"architecture", "model_type"} else None
    if (name := given or _recorded_model(checkpoint.options)) is None:
        raise S4Error(
            f"{origin} holds weights alone, which do not give the number of heads or the "
            "preprocessing: name the model that they were trained from, as in "
            'Pretrained(..., architecture="vit_small_patch16_224.augreg_in21k") or in a '
            f'{_CONFIG} beside the file: {{"architecture": "vit_small_patch16_224.augreg_in21k"}}'
        )
    architecture = _described(_whole_name(name))
    return timm_layout(checkpoint.weights, architecture, origin), architecture


def _recorded_model(options: Mapping[str, Any]) -> str | None:
    names = (options.get(option) for option in _MODEL_OPTIONS)
    texts = (name for name in names if isinstance(name, str))
    return next((name for name in texts if "/" in name or timm.is_model(name)), None)


def _of_adapter(
    name: str, config: Mapping[str, Any], given: Name | None, origin: str
) -> tuple[dict[str, Tensor], Architecture]:
    lora.check_plain(config, origin)
    base = _whole_name(given or config.get("base_model_name_or_path") or name)
    if base == name:
        raise S4Error(f"{origin} does not name the model that it adapts: give it as architecture")
    architecture = _described(base, processor_in=name)
    weights = _weights(base, _WEIGHTS)
    state = timm_layout(weights, architecture, base)
    adapter = _weights(name, _ADAPTER_WEIGHTS)
    state, has_own_head = lora.merged(state, adapter, config, architecture, origin)
    if has_own_head:
        with _reading(name, _CONFIG):
            names = class_names_in(read_json(name, _CONFIG).get("id2label"), origin)
        architecture = replace(architecture, class_names=names, class_descriptions=None)
    return state, architecture


def _adapter_config(name: str) -> dict[str, Any]:
    # Offline, a model that is cached must load, though its lack of an adapter is not on record.
    with _reading(name, _CONFIG), suppress(LocalEntryNotFoundError):
        return read_json(name, _ADAPTER_CONFIG)
    return {}


def _described(name: str, processor_in: str | None = None) -> Architecture:
    with _reading(name, _CONFIG):
        library, config = resolve(name)
        if library == "timm":
            return timm_reader.named(config.get("architecture", name), config)
        homes = [processor_in, name] if processor_in else [name]
        return transformers_reader.of_config(config, name, homes)


def _weights(name: str, usual: tuple[str, ...]) -> dict[str, Tensor]:
    if not has_files(name):
        return timm_reader.published_weights(name)
    with _reading(name, "weights"):
        files = _weight_files(name, usual)
    if not files:
        raise S4Error(f"{name} has no {usual[0]}, nor one other file of weights: name the file")
    return {key: value for file in files for key, value in read_checkpoint(file).weights.items()}


def _weight_files(name: str, usual: tuple[str, ...]) -> list[Path]:
    for file in usual:
        if path := find_file(name, file):
            return [path]
        if shards := read_json(name, f"{file}.index.json").get("weight_map"):
            return [find_file(name, shard) or Path(name, shard) for shard in set(shards.values())]
    others = [path for path in Path(name).glob("*") if path.name.endswith(_ENDINGS)]
    return others if is_folder(name) and len(others) == 1 else []


@contextmanager
def _reading(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except S4Error:
        raise
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise S4Error(
            f"{name} must be a model's folder or Hugging Face repository, but its {what} cannot "
            f"be read: {error}"
        ) from None

"""Finds a pretrained model's files, and tells timm's models from those of transformers."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

from s4ext.errors import S4Error

NAMES = "a timm name, a Hugging Face name such as facebook/dinov2-small, or a folder"
_PROCESSOR = "preprocessor_config.json"


class Resolved(NamedTuple):
    library: Literal["timm", "transformers"]
    config: dict[str, Any]
    """Its config.json. A name that timm looks up by itself has none."""


def resolve(name: str) -> Resolved:
    """Which library describes a name that `full_name` gave. No weights are fetched."""
    if not has_files(name):
        return Resolved("timm", {})
    if is_folder(name) and not Path(name).is_dir():
        raise S4Error(f"there is no folder {name}: a pretrained model is {NAMES}")
    if not (config := read_json(name, "config.json")):
        raise S4Error(
            f"{name} has no config.json: save it with transformers' save_pretrained or timm's "
            "save_for_hf"
        )
    # Both libraries describe a model in config.json, and only timm's names an "architecture".
    return Resolved("timm" if "architecture" in config else "transformers", config)


def has_files(name: str) -> bool:
    """Whether it is a folder or a repository, and not a name that timm looks up by itself."""
    return is_folder(name) or ("/" in name and ":" not in name)


def is_folder(name: str) -> bool:
    """Of a name that `full_name` gave."""
    return Path(name).is_absolute()


def full_name(name: str) -> str:
    """A folder as an absolute path, so that it is found again from anywhere."""
    path = Path(name).expanduser()
    if path.is_dir() or name.startswith((".", "~")):
        return str(path.absolute() if path.is_absolute() else path.resolve())
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:")


def find_file(name: str, file: str) -> Path | None:
    """One of a folder's or a hub model's files, if it has it."""
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    if is_folder(name):
        return Path(name, file) if Path(name, file).is_file() else None
    if try_to_load_from_cache(name, file) is _CACHED_NO_EXIST:
        return None
    try:
        return Path(hf_hub_download(name, file))
    except errors.LocalEntryNotFoundError:
        raise
    except errors.EntryNotFoundError:
        return None


def read_json(name: str, file: str) -> dict[str, Any]:
    """Nothing, if there is no such file."""
    path = find_file(name, file)
    try:
        contents = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise S4Error(f"{path} is not JSON: {error}") from None
    if not isinstance(contents, dict):
        raise S4Error(f"{path} must hold a JSON object")
    return contents


def processor_settings(name: str) -> dict[str, Any] | None:
    """Those of the model's image processor, if it has one."""
    if find_file(name, _PROCESSOR):
        return read_json(name, _PROCESSOR)
    return read_json(name, "processor_config.json").get("image_processor")

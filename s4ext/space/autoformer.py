"""AutoFormer's YAML files and config dicts, as the arguments of spaces and subnets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from s4ext.errors import S4Error
from s4ext.space.dimension import STANDARD
from s4ext.space.values import MAX_BLOCKS, is_collection, shown
from s4ext.yaml_text import read_yaml as read_file

T = TypeVar("T")

PUBLISHED: dict[str, Any] = {"relative_position": True, "pool": "mean", "moving_qkv_bias": True}
"""The options of the ViT family that AutoFormer's ImageNet models have."""
_DIMENSIONS = {"embed_dim", "depth", "num_heads", "mlp_ratio"}


def read_space(path: str | PathLike[str], build: Callable[..., T]) -> T:
    """The file's `SEARCH_SPACE`, as the keywords of `build`."""
    document = read_yaml(path)
    with _naming(path):
        return build(**dimensions_of(document, "SEARCH_SPACE"))


def read_subnet(source: str | PathLike[str] | Mapping[str, Any], build: Callable[..., T]) -> T:
    """The `RETRAIN` block of a file or a mapping, that block alone, or a config dict."""
    if isinstance(source, Mapping):
        return build(**_subnet(source if "RETRAIN" in source else {"RETRAIN": source}))
    document = read_yaml(source)
    with _naming(source):
        return build(**_subnet(document))


def read_yaml(path: str | PathLike[str]) -> Any:
    if not isinstance(path, str | PathLike):
        raise S4Error(f"expected the path of an AutoFormer YAML file, not {shown(path)}")
    return read_file(Path(path))


def dimensions_of(document: Any, block: str) -> dict[str, Any]:
    """A block's values under our names."""
    if not isinstance(document, Mapping) or not isinstance(document.get(block), Mapping):
        found = list(document) if isinstance(document, Mapping) else document
        raise S4Error(f"there is no {block} block with settings under it, only {shown(found)}")
    given = document[block]
    values = {str(key).lower().replace("layer_num", "depth"): v for key, v in given.items()}
    if len(values) != len(given) or values.keys() != _DIMENSIONS:
        raise S4Error(
            f"{block} takes EMBED_DIM, DEPTH (or layer_num), NUM_HEADS and MLP_RATIO, "
            f"not {', '.join(map(repr, given))}"
        )
    return {name: _numbers(value) for name, value in values.items()}


def _numbers(value: Any) -> Any:
    """Text that is no number stays, for the dimension's own check to name."""
    if isinstance(value, list):
        return [_numbers(each) for each in value]
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value) if value.isdecimal() else float(value)
    return value


def _subnet(document: Any) -> dict[str, Any]:
    values = dimensions_of(document, "RETRAIN")
    depth = int(STANDARD["depth"].checked(values.pop("depth")))
    # AutoFormer ignores the values of blocks past the depth.
    used: dict[str, Any] = {
        name: STANDARD[name].checked_each(value, MAX_BLOCKS)[:depth]
        if is_collection(value)
        else value
        for name, value in values.items()
    }
    width, *others = set(STANDARD["embed_dim"].checked_each(used.pop("embed_dim"), MAX_BLOCKS))
    if others:
        raise S4Error(f"all blocks must share one embed_dim, not {shown(values['embed_dim'])}")
    for name, own in used.items():
        if is_collection(own) and len(own) < depth:
            raise S4Error(f"{name} has {len(own)} values for {depth} blocks")
    return {"embed_dim": int(width), "depth": depth, **used}


@contextmanager
def _naming(path: str | PathLike[str]) -> Iterator[None]:
    try:
        yield
    except S4Error as error:
        raise S4Error(f"{path}: {error}") from None

"""Reads subnets from a file: s4ext's JSON, or AutoFormer's YAML."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from s4ext.errors import S4Error
from s4ext.space import Subnet

_EXAMPLE = '{"embed_dim": 48, "depth": 2, "num_heads": [1, 3], "mlp_ratio": 2}'


def read_subnets(path: Path, check: Callable[[Subnet], object]) -> list[Subnet]:
    """One subnet or a list, bare or as `evaluate`, `search` and `run` write them.

    `check` raises `S4Error` for a subnet that the caller cannot use.
    """
    path = path.expanduser()
    if not path.is_file():
        raise S4Error(f"there is no file {path}: subnets come in a JSON or an AutoFormer YAML file")
    if path.suffix.lower() in (".yaml", ".yml"):
        return _checked([Subnet.from_autoformer(path).to_dict()], path, check)
    return _checked(_entries(path.read_bytes(), path), path, check)


def read_one_subnet(path: Path, check: Callable[[Subnet], object]) -> Subnet:
    return _only(read_subnets(path, check), path)


def parse_one_subnet(text: str, origin: str, check: Callable[[Subnet], object]) -> Subnet:
    """From what a JSON file would hold. Messages call it `origin`."""
    try:
        entries = _entries(text, origin)
    except S4Error as error:
        raise S4Error(f"{error}: write '{_EXAMPLE}'") from None
    return _only(_checked(entries, origin, check), origin)


def _checked(entries: list[Any], origin: object, check: Callable[[Subnet], object]) -> list[Subnet]:
    subnets = []
    for number, entry in enumerate(entries, 1):
        try:
            bare = entry.get("subnet", entry) if isinstance(entry, dict) else entry
            subnets.append(Subnet.from_dict(bare))
            check(subnets[-1])
        except S4Error as error:
            raise S4Error(f"{origin}, subnet {number}: {error}") from None
    return subnets


def _only(subnets: list[Subnet], origin: object) -> Subnet:
    subnet, *others = subnets
    if others:
        raise S4Error(f"{origin} holds {len(others) + 1} subnets: keep one")
    return subnet


def _entries(text: bytes | str, origin: object) -> list[Any]:
    try:
        contents = json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise S4Error(f"{origin} is not JSON in UTF-8: {error}") from None
    except RecursionError:
        raise S4Error(f"{origin} is nested too deeply to hold subnets") from None
    if isinstance(contents, dict) and "subnets" in contents:
        contents = contents["subnets"]
    elif isinstance(contents, dict):
        contents = contents.get("best", contents)
    if not contents:
        raise S4Error(f"{origin} holds no subnet")
    return contents if isinstance(contents, list) else [contents]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"{max(names, key=names.count)} is set twice in one object")
    return dict(pairs)

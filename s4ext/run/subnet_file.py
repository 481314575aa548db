"""Reads subnets from a file: s4ext's JSON, or AutoFormer's YAML."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from s4ext.errors import S4Error
from s4ext.space import Subnet


def read_subnets(path: Path, check: Callable[[Subnet], object]) -> list[Subnet]:
    """One subnet or a list, bare or as `evaluate`, `search` and `run` write them.

    `check` raises `S4Error` for a subnet that the caller cannot use.
    """
    path = path.expanduser()
    if not path.is_file():
        raise S4Error(f"there is no file {path}: subnets come in a JSON or an AutoFormer YAML file")
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    entries = [Subnet.from_autoformer(path).to_dict()] if is_yaml else _entries(path)
    subnets = []
    for number, entry in enumerate(entries, 1):
        try:
            bare = entry.get("subnet", entry) if isinstance(entry, dict) else entry
            subnets.append(Subnet.from_dict(bare))
            check(subnets[-1])
        except S4Error as error:
            raise S4Error(f"{path}, subnet {number}: {error}") from None
    return subnets


def read_one_subnet(path: Path, check: Callable[[Subnet], object]) -> Subnet:
    subnet, *others = read_subnets(path, check)
    if others:
        raise S4Error(f"{path} holds {len(others) + 1} subnets: keep one")
    return subnet


def _entries(path: Path) -> list[Any]:
    try:
        contents = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise S4Error(f"{path} is not JSON in UTF-8: {error}") from None
    if isinstance(contents, dict) and "subnets" in contents:
        contents = contents["subnets"]
    elif isinstance(contents, dict):
        contents = contents.get("best", contents)
    if not contents:
        raise S4Error(f"{path} holds no subnet")
    return contents if isinstance(contents, list) else [contents]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"{max(names, key=names.count)} is set twice in one object")
    return dict(pairs)

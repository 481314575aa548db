"""Validates settings with pydantic, and words its findings for whoever wrote them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_type_hints

from pydantic import BaseModel, TypeAdapter, ValidationError

from s4ext.errors import S4Error, did_you_mean
from s4ext.space.values import shown

T = TypeVar("T")

_MOST_PROBLEMS = 5
_OTHER_NAMES = {
    **dict.fromkeys(("flops", "gflops", "gmacs", "max_flops", "max_macs"), "macs"),
    # By its letters alone this is nearest to its opposite, min_params.
    "max_params": "params",
    "learning_rate": "lr",
    "dataset": "data",
}
_NOT_A_SECTION = ("model_type", "dataclass_type", "dict_type")


def validated(model: type[T], settings: Mapping[str, Any], owner: str = "a config") -> T:
    try:
        return TypeAdapter(model).validate_python(settings)
    except ValidationError as error:
        known = list(setting_names(model))
        # A misspelt key also leaves the right one missing, and is the better thing to read first.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] == "missing")
        lines = [_worded(problem, known, owner) for problem in problems[:_MOST_PROBLEMS]]
        raise S4Error("\n".join(lines)) from None


def setting_names(section: Any, prefix: str = "") -> Iterator[str]:
    """The dotted name of every setting in this section."""
    types: dict[str, Any] = {}
    if isinstance(section, type) and issubclass(section, BaseModel):
        types = {name: field.annotation for name, field in section.model_fields.items()}
    elif dataclasses.is_dataclass(section):
        hints = get_type_hints(section)
        types = {field.name: hints[field.name] for field in dataclasses.fields(section)}
        types |= dict.fromkeys(getattr(section, "ALSO_TAKES", ()))
    for name, inner in types.items():
        yield prefix + name
        yield from setting_names(inner, f"{prefix}{name}.")


def _worded(problem: Mapping[str, Any], known: list[str], owner: str) -> str:
    path = [part for part in problem["loc"] if isinstance(part, str)]
    key, kind, given = ".".join(path), problem["type"], shown(problem["input"])
    if kind in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{key} is not a setting: {_suggestion('.'.join(path[:-1]), path[-1], known, owner)}"
    if kind == "missing":
        inside = _children(key, known)
        return f"{key} is missing" + (f": it takes {', '.join(inside)}" if inside else "")
    if kind == "value_error":
        return ": ".join(filter(None, [key, str(problem["ctx"]["error"])]))
    if kind in _NOT_A_SECTION:
        return f"{key} must hold 'name: value' pairs, not {given}"
    if problem["input"] is None:
        return f"{key} has no value: give it one, or leave it out"
    rule = problem["msg"].replace("Input should", "must").partition(", unable")[0]
    return f"{key} {rule}, not {given}"


def _children(section: str, known: list[str]) -> list[str]:
    return [name for parent, _, name in (key.rpartition(".") for key in known) if parent == section]


def _suggestion(section: str, name: str, known: list[str], owner: str) -> str:
    if name.isdigit():
        return "a comma inside braces splits a number, so write 150000 or 0.5"
    if ":" in name or "=" in name:
        return "write 'name: value', with a space after the colon"
    if "." in name:
        return "in a file, nest the names, as in 'train: {epochs: 6}'"
    meant, siblings = _OTHER_NAMES.get(name.lower(), name.lower()), _children(section, known)
    elsewhere = [key for key in known if key.rpartition(".")[2] == meant]
    if elsewhere and meant not in siblings:
        return f"did you mean {' or '.join(elsewhere)}?"
    listing = f"{section or owner} takes {', '.join(siblings)}"
    return did_you_mean(meant, siblings, listing, prefix=section and f"{section}.")

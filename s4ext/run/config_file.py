"""A config as YAML: read from a file or a preset, with `--set` overrides, and written back."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from s4ext.errors import S4Error
from s4ext.run.presets import presets

MAX_BYTES = 64 * 1024

_IMPLICIT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to type. YAML 1.1 would read 010 as 8."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _IMPLICIT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, contents: bytes | str) -> None:
        super().__init__(contents)
        # Text copied from a web page has no-break spaces, which YAML would take for letters.
        self.buffer: str = self.buffer.replace("\N{NO-BREAK SPACE}", " ")

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in lines:
                problem = f"{key.value} is already set on line {lines[key.value]}: keep one of them"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return node


class _Dumper(yaml.SafeDumper):
    """One setting a line, lists included."""


_Dumper.add_representer(
    list, lambda dumper, values: dumper.represent_sequence("tag:yaml.org,2002:seq", values, True)
)


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_settings(source: str) -> dict[str, Any]:
    """The settings of a file, or else of the preset with that name."""
    settings = _parsed(_contents(source), source)
    if not isinstance(settings, dict):
        raise S4Error(f"{source} has no settings: write lines such as 'budget: {{params: 150k}}'")
    return settings


def overridden(
    settings: dict[str, Any], overrides: Iterable[str], flags: Mapping[str, object]
) -> dict[str, Any]:
    """A copy with each `key=value` set, and then each flag that was given."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (equals and key.strip()):
            raise S4Error(f"--set takes key=value, such as train.epochs=3, not {override!r}")
        settings = _with(settings, key.strip().split("."), _parsed(text, f"--set {override}"))
    for key, value in flags.items():
        if value is not None:
            settings = _with(settings, key.split("."), value)
    return settings


def _contents(source: str) -> bytes | str:
    path, known = Path(source).expanduser(), presets()
    if source in known and not path.is_file():
        return known[source].text
    if path.is_dir():
        raise S4Error(f"{source} is a folder: the config is a YAML file, and images go in --data")
    if not path.exists():
        close = difflib.get_close_matches(source, known, n=1)
        hint = f"did you mean {close[0]}?" if close else "'s4ext presets' lists those"
        raise S4Error(f"{source} is neither a file nor a preset: {hint}")
    try:
        with path.open("rb") as file:
            contents = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise S4Error(f"cannot read the config {source}: {error.strerror}") from None
    if len(contents) > MAX_BYTES:
        raise S4Error(f"{source} is over {MAX_BYTES // 1024} KiB, too large to be a config")
    return contents


def _parsed(contents: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(contents, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        fix = ": use spaces, not tabs" if "'\\t'" in cause else ""
        raise S4Error(f"{origin}{place}: {cause}{fix}") from None
    except yaml.reader.ReaderError as error:
        raise S4Error(
            f"{origin} is not plain text at position {error.position} ({error.reason}): "
            "save it as UTF-8"
        ) from None


def _with(settings: Any, keys: list[str], value: Any) -> dict[str, Any]:
    """A copy with one value set. A YAML alias may share the original with another section."""
    settings = settings if isinstance(settings, dict) else {}
    first, *rest = keys
    return {**settings, first: _with(settings.get(first), rest, value) if rest else value}

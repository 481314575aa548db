"""The one YAML reader, for configs, `--set` values and AutoFormer's files."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

import yaml

from s4ext.errors import S4Error

# An alias counts towards each of these as all that it stands for.
MAX_BYTES = 64 * 1024
MAX_VALUES = 2000
MAX_NESTING = 20

_TAG = "tag:yaml.org,2002:"
_FIXES = {
    "'\\t'": "use spaces, not tabs",
    "'`'": "remove the Markdown fence around the settings",
    "escape": "put a path with backslashes in single quotes",
}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for their reader to type. YAML 1.1 would read 010 as 8."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [each for each in resolvers if each[0] in (f"{_TAG}null", f"{_TAG}merge")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, contents: bytes | str) -> None:
        super().__init__(contents)
        # Text copied from a web page has no-break spaces, which YAML would take for letters.
        self.buffer: str = self.buffer.replace("\N{NO-BREAK SPACE}", " ")
        self._values = self._characters = self._nesting = 0

    def fetch_flow_collection_start(self, token: Any) -> None:
        """The scanner reads far ahead of `compose_node`, and slows with each open bracket."""
        if self.flow_level > MAX_NESTING:
            self._count("", self.flow_level, self.get_mark())
        super().fetch_flow_collection_start(token)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            self._count_again(node, self._nesting, event.start_mark)
            return node
        self._count(getattr(event, "value", ""), self._nesting, event.start_mark)
        self._nesting += 1
        node = super().compose_node(parent, index)
        self._nesting -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in lines:
                problem = f"{key.value} is already set on line {lines[key.value]}: keep one of them"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return node

    def _count_again(self, node: Any, nesting: int, alias: Any) -> None:
        if node.end_mark is None:
            problem = "this alias is inside the value that it stands for"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=alias)
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._count(node.value if is_scalar else "", nesting, alias)
        for entry in () if is_scalar else node.value:
            for inner in entry if isinstance(node, yaml.MappingNode) else [entry]:
                self._count_again(inner, nesting + 1, alias)

    def _count(self, text: str, nesting: int, mark: Any) -> None:
        self._values += 1
        self._characters += len(text)
        if nesting > MAX_NESTING:
            excess = f"{MAX_NESTING} levels of nesting"
        elif self._values > MAX_VALUES:
            excess = f"{MAX_VALUES:,} names and values"
        elif self._characters > MAX_BYTES:
            excess = f"{MAX_BYTES // 1024} KiB of text"
        else:
            return
        problem = f"this passes the limit of {excess}, with any aliases written out"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


# People write `!!float 1e-3` because other readers take 1e-3 for text.
for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(_TAG + _kind, _Loader.yaml_constructors[f"{_TAG}str"])


def read_yaml(path: Path) -> Any:
    try:
        with path.expanduser().open("rb") as file:
            contents = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise S4Error(f"cannot read {path}: {error.strerror}") from None
    return parse_yaml(contents, str(path))


def parse_yaml(contents: bytes | str, origin: str) -> Any:
    """Dicts, lists, text and None. Messages call the source `origin`."""
    if len(contents) > MAX_BYTES:
        raise S4Error(f"{origin} is over {MAX_BYTES // 1024} KiB, too large to be a config")
    try:
        return yaml.load(contents, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        fixes = [fix for sign, fix in _FIXES.items() if sign in cause]
        raise S4Error(": ".join([f"{origin}{place}", cause, *fixes[:1]])) from None
    except yaml.reader.ReaderError as error:
        raise S4Error(
            f"{origin} is not plain text at position {error.position} ({error.reason}): "
            "save it as UTF-8"
        ) from None
    except (ValueError, OverflowError) as error:
        # PyYAML lets these through from an escape that names no character.
        raise S4Error(f"{origin} is not valid YAML: {error}") from None

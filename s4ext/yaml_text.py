"""YAML as configs, `--set` values and AutoFormer's files hold it, within limits."""

from __future__ import annotations

import io
import json
import warnings
from pathlib import Path
from typing import Any

from s4ext.errors import S4Error

# Importing it adds to the process's filters.
with warnings.catch_warnings():
    from ruamel.yaml import YAML, MappingNode, Node, SafeConstructor, SafeRepresenter, ScalarNode
    from ruamel.yaml.composer import MaxDepthExceededError
    from ruamel.yaml.error import MarkedYAMLError
    from ruamel.yaml.reader import ReaderError

# An alias counts towards each of these as all that it stands for.
MAX_BYTES = 64 * 1024
MAX_VALUES = 2000
MAX_NESTING = 20

_TAG = "tag:yaml.org,2002:"
_EXCESS = "this passes the limit of {}, with any aliases written out"
_TOO_DEEP = _EXCESS.format(f"{MAX_NESTING} levels of nesting")
_FIXES = {
    "'\\t'": "use spaces, not tabs",
    "'`'": "remove the Markdown fence around the settings",
    "escape": "put a path with backslashes in single quotes",
}


class _AsText(SafeConstructor):
    """Leaves scalars for their reader to type: a folder may be called 007, or 2024-01-01."""


class _OneSettingALine(SafeRepresenter):
    def represent_list(self, values: Any) -> Any:
        return self.represent_sequence(f"{_TAG}seq", values, flow_style=True)


_OneSettingALine.add_representer(list, _OneSettingALine.represent_list)
for _kind in ("bool", "int", "float", "timestamp", "value"):
    _AsText.add_constructor(_TAG + _kind, SafeConstructor.construct_yaml_str)


def as_yaml(settings: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style = _OneSettingALine, False
    # In YAML 1.1's spelling, as 1.0e-05, which PyYAML too takes for a number.
    yaml.version, yaml.sort_base_mapping_type_on_output = (1, 1), False  # type: ignore[assignment]
    yaml.dump(settings, text)
    return text.getvalue().partition("---\n")[2]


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
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.max_depth = _AsText, MAX_NESTING + 1
    try:
        if isinstance(contents, bytes):
            contents = contents.decode(json.detect_encoding(contents))
        with warnings.catch_warnings(action="ignore"):
            # Text copied from a web page has no-break spaces, which YAML would take for letters.
            root = yaml.compose(contents.replace("\N{NO-BREAK SPACE}", " "))
            if root:
                _check(root, root.start_mark, [0])
            return root and yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        cause = ", ".join(filter(None, [error.context, error.problem]))
        cause = _TOO_DEEP if isinstance(error, MaxDepthExceededError) else cause
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fixes = [fix for sign, fix in _FIXES.items() if sign in cause]
        raise S4Error(": ".join([origin + place, cause, *fixes[:1]])) from None
    except (UnicodeDecodeError, ReaderError) as error:
        raise S4Error(f"{origin} is not plain text ({error.reason}): save it as UTF-8") from None
    except (ValueError, OverflowError, TypeError, KeyError, AssertionError) as error:
        # ruamel.yaml lets these through, as from an escape that names no character.
        raise S4Error(f"{origin} is not valid YAML: {error}") from None


def _check(node: Node, mark: Any, sizes: list[int], *above: Node) -> None:
    """Visits a node as often as aliases repeat it. `mark` is the last place on the way to it."""
    sizes.append(sizes[-1] + len(node.value) * isinstance(node, ScalarNode))
    for is_faulty, problem in (
        (node in above, "this alias is inside the value that it stands for"),
        (len(above) > MAX_NESTING, _TOO_DEEP),
        (len(sizes) > MAX_VALUES + 1, _EXCESS.format(f"{MAX_VALUES:,} names and values")),
        (sizes[-1] > MAX_BYTES, _EXCESS.format(f"{MAX_BYTES // 1024} KiB of text")),
    ):
        if is_faulty:
            raise MarkedYAMLError(problem=problem, problem_mark=mark)
    lines: dict[str, int] = {}
    for entry in () if isinstance(node, ScalarNode) else node.value:
        key, *value = entry if isinstance(node, MappingNode) else [entry]
        own = max(mark, key.start_mark, key=lambda each: each.line)
        # ruamel.yaml looks for repeated keys too, but not in a mapping with a merge.
        if value and isinstance(key, ScalarNode):
            if key.value in lines:
                problem = f"{key.value} is already set on line {lines[key.value]}: keep one of them"
                raise MarkedYAMLError(problem=problem, problem_mark=own)
            lines[key.value] = own.line + 1
        for inner in (key, *value):
            _check(inner, own, sizes, *above, node)

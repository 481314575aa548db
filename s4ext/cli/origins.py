"""Says where a setting in an error comes from, if the user did not write it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from s4ext.errors import S4Error


@contextmanager
def naming_origins(
    source: str | None,
    overrides: list[str] | None,
    flags: Mapping[str, object],
    saved: Mapping[str, Any] | None = None,
) -> Iterator[None]:
    """The arguments are those of `load_settings`. `saved` is what a supernet was trained with."""
    try:
        yield
    except S4Error as error:
        message = str(error)
        for key in (key for key, flag in flags.items() if flag is not None and "." in key):
            message = message.replace(key, f"--{key.rpartition('.')[2]}")
        # Settings that cannot be read are the error itself.
        with suppress(S4Error):
            for origin, settings in _unwritten(source, overrides or [], flags, dict(saved or {})):
                if keys := [key for key, value in settings.items() if _names(message, key, value)]:
                    option = "--data" if keys == ["data"] else "--set"
                    message += f". {origin} sets {' and '.join(keys)}, and {option} overrides that"
        error.args = (message,)
        raise


def _unwritten(
    source: str | None, overrides: list[str], flags: Mapping[str, object], saved: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    from s4ext.config.presets import presets
    from s4ext.config.reading import overridden, read_settings

    config = {} if source is None else read_settings(source)
    layers = {"The supernet's config.yaml": {k: v for k, v in saved.items() if k not in config}}
    if source in presets() and not Path(source).is_file():
        layers[f"The preset {source}"] = config
    written = _dotted(overridden({}, overrides, flags))
    for origin, layer in layers.items():
        kept = _dotted(overridden(layer, overrides, flags))
        yield origin, {key: value for key, value in kept.items() if key not in written}


def _dotted(settings: dict[str, Any]) -> dict[str, Any]:
    dotted: dict[str, Any] = {}
    for key, value in settings.items():
        inner = value if isinstance(value, dict) else {}
        dotted |= {f"{key}.{name}": own for name, own in inner.items()} or {key: value}
    return dotted


def _names(message: str, key: str, value: Any) -> bool:
    """As "family.num_classes is 10", "patch_size 7" and "params=50_000" do, but advice does not."""
    if key == "data":
        return str(value) in message
    return bool(re.search(rf"\b{re.escape(key.rpartition('.')[2])}( is | |=)[\d\[]", message))

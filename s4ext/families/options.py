"""Options and checks that families share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields

from s4ext.errors import S4Error
from s4ext.families.family import Family
from s4ext.space import Dimension, Value

BY_CHANNELS = (Dimension("num_heads", least=0), Dimension("mlp_channels", least=0))


def short_repr(family: Family) -> str:
    """With only the options that are not at their defaults."""
    values = ((field, getattr(family, field.name)) for field in fields(family))
    options = (f"{field.name}={value!r}" for field, value in values if value != field.default)
    return f"{type(family).__name__}({', '.join(options)})"


def check_switches(family: Family) -> None:
    for field in fields(family):
        value = getattr(family, field.name)
        if isinstance(field.default, bool) and not isinstance(value, bool):
            raise S4Error(f"{field.name} is True or False, not {value!r}")


def check_hidden(choices: Mapping[str, Sequence[Value]], scale: Value = 1) -> None:
    """`scale` is the least that any block multiplies its MLP's width by."""
    width, ratio = min(choices["embed_dim"]), min(choices["mlp_ratio"])
    if width * ratio * scale < 1:
        raise S4Error(f"embed_dim {width} at mlp_ratio {float(ratio)} leaves no hidden channel")


def check_features(width: int, num_classes: int) -> None:
    if width != num_classes:
        raise S4Error(
            f"a backbone with no head outputs its {width} channels, but num_classes is "
            f"{num_classes}: they must be equal"
        )

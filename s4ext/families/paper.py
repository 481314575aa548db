"""The paper's approximate parameter counts, Eq. 7 to 10, as printed.

They assume its settings, such as RGB images of 224 px, heads of 64 and relative positions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from s4ext.errors import S4Error
from s4ext.space import Subnet
from s4ext.space.steps import resolved
from s4ext.space.values import MAX_BLOCKS, exact

FORMULAS = ("vit", "swin", "shunted", "ladder")


def paper_count(family: Any, subnets: Any) -> int | list[int]:
    if isinstance(subnets, Iterable):
        return [sum(_terms(family, subnet)) for subnet in subnets]
    return sum(_terms(family, subnets))


def _terms(family: Any, subnet: Subnet) -> Iterator[int]:
    outline, values = resolved(family, subnet)
    if outline.stages:
        raise S4Error('the paper has no formula for a family by_stage: use formula="exact"')
    d = w = values["embed_dim"]
    # The stem, and what lies between stages.
    ends = {"vit": 1539 * d, "swin": 105 * d + 168 * d**2, "shunted": 1728 + 301 * d + 378 * d**2}
    yield ends.get(family.name, 24 * d)
    for i, block in enumerate(outline.blocks):
        stage = block // MAX_BLOCKS
        w = d << stage
        scale = family.ratio_scale[stage] if family.name == "shunted" else 1
        ratio = exact(values["mlp_ratio"][i]) * scale if "mlp_ratio" in values else 0
        hidden = math.floor(w * ratio) if ratio else values["mlp_channels"][i]
        mlp = (2 * w + 1) * hidden + 3 * w
        if family.name == "vit":
            yield mlp + 7 * w + (256 * w + 192) * values["num_heads"][i] + 7680
        elif family.name == "swin":
            yield mlp + 4 * w**2 + 6 * w + 169 * family.num_heads[stage]
        elif family.name == "shunted":
            yield mlp + 4 * w**2 + 10 * w
        else:
            yield round(ratio * w**2) + 8 * w**2 + 13 * w
    yield 2 * w + family.num_classes * (w + 1)

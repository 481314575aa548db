"""Chooses a ViT and a start space for a run with no config, from its budget and its data."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel, PositiveInt

from s4ext.config.schema import BudgetConfig, Config
from s4ext.data.load import DataShape
from s4ext.errors import BudgetError, S4Error
from s4ext.families.family import nearest_multiples
from s4ext.families.vit import stem_halvings
from s4ext.space import Budget, SearchSpace
from s4ext.space.refusals import sizes_text
from s4ext.validation import validated

Settings = dict[str, Any]


class _Resolution(NamedTuple):
    least_params: int
    most_pixels: int
    least_patches: int


# Sides of the image and of its grid. Time grows with the tokens, so a small model gets few.
_RESOLUTIONS = (
    _Resolution(10_000_000, 224, 7),
    _Resolution(3_000_000, 128, 7),
    _Resolution(1_000_000, 64, 7),
    _Resolution(100_000, 64, 4),
    _Resolution(0, 32, 4),
)
_LEAST_PIXELS = 8
_PATCH_SIZES = (16, 8, 4, 2)
_WIDTHS = (*range(8, 48, 4), *range(48, 128, 8), *range(128, 384, 16), *range(384, 4097, 32))
# The widest centre is found at the first, and the others use up what it leaves of the budget.
_RATIOS = (2, 2.5, 3, 3.5, 4)
_RATIO_STEP = 0.5
_LEAST_DEPTH, _MOST_DEPTH = 2, 14
_MOST_STEM_CHANNELS = 128
# In a short training these gain more than a block of the same size does.
_UNSTRIDED_CONVOLUTIONS = 2


class _GivenFamily(BaseModel):
    name: str = "vit"
    image_size: PositiveInt | None = None
    patch_size: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    stem_channels: list[PositiveInt] | None = None


class _GivenSpace(BaseModel):
    embed_dim: list[PositiveInt] | PositiveInt | None = None
    image_size: list[PositiveInt] | PositiveInt | None = None


class _Given(BaseModel):
    """The settings that others are chosen by."""

    pretrained: str | None = None
    family: _GivenFamily = _GivenFamily()
    space: _GivenSpace = _GivenSpace()
    budget: BudgetConfig = BudgetConfig()


class _Outline(NamedTuple):
    """What is settled before the width."""

    image_size: int
    patch_size: int
    depth: int


def chosen_settings(settings: Settings, data: DataShape) -> Settings:
    """The `settings`, with what they leave out of `family` and `space` chosen for their budget."""
    given = validated(_Given, settings)
    if given.pretrained or given.family.name.lower() != "vit":
        raise S4Error(
            "with no config, s4ext chooses a ViT to train from scratch: for another family start "
            "from one of 's4ext presets', and for a pretrained model use 's4ext shrink'"
        )
    budget = Budget(given.budget.params, given.budget.macs, rule=given.budget.rule)
    candidate = partial(_candidate, settings, given.family.head_dim)

    def space(outline: _Outline, width: int, ratio: float) -> SearchSpace:
        config = validated(Config, candidate(outline, width, ratio))
        family = config.build_family(num_classes=data.classes, in_chans=data.channels)
        return config.space.build(family)

    def is_too_large(outline: _Outline, width: int, ratio: float = _RATIOS[0]) -> bool:
        return not space(outline, width, ratio).is_legal(budget)

    widths = _listed(given.space.embed_dim)
    widths = [widths[len(widths) // 2]] if widths else list(_WIDTHS)
    outline = _outline(given, data.side, budget.params or math.inf, budget.macs or math.inf)
    if is_too_large(outline, widths[0]):
        outline = _outline(given, data.side, 0, 0)
    if is_too_large(outline, widths[0]):
        raise BudgetError(_too_small(space(outline, widths[0], _RATIOS[0]), budget))
    width = widths[bisect.bisect(widths, False, 1, key=partial(is_too_large, outline)) - 1]
    ratio = _RATIOS[bisect.bisect(_RATIOS, False, 1, key=partial(is_too_large, outline, width)) - 1]
    return candidate(outline, width, ratio)


def _outline(given: _Given, side: int, params: float, macs: float) -> _Outline:
    sizes = _listed(given.family.image_size) + _listed(given.space.image_size)[::-1]
    for resolution in _RESOLUTIONS:
        pixels = sizes[0] if sizes else min(max(side, _LEAST_PIXELS), resolution.most_pixels)
        patch = given.family.patch_size or _patch_size(given, sizes, pixels, resolution)
        grid = _grid(pixels, patch)
        # A block's weight makes a multiply-add for each token, and the stem's weights make more.
        worth = min(params, macs / (grid**2 + pixels / 2))
        if worth >= resolution.least_params:
            break
    # 2 blocks at 150k parameters, and DeiT-S's 12 at 22M.
    depth = min(max(round(2 * (worth / 150_000) ** 0.36), _LEAST_DEPTH), _MOST_DEPTH)
    return _Outline(pixels if sizes else grid * patch, patch, depth)


def _grid(pixels: int, patch: int) -> int:
    return max((pixels + patch // 2) // patch, 1)


def _patch_size(given: _Given, sizes: list[int], pixels: int, resolution: _Resolution) -> int:
    """The largest that leaves enough patches, or half of that if it must divide given `sizes`."""
    stem = given.family.stem_channels
    fitting = [
        each
        for each in _PATCH_SIZES
        if _grid(pixels, each) >= resolution.least_patches
        and not (stem and len(stem) < stem_halvings(each))
    ][:2] or [_PATCH_SIZES[-1]]
    for patch in fitting:
        if not (odd := [size for size in sizes if size % patch]):
            return patch
    raise S4Error(
        f"patches of {fitting[-1]} px do not divide image_size {odd[0]}: use "
        f"{nearest_multiples(odd[0], fitting[-1])}, or set family.patch_size"
    )


def _candidate(
    settings: Settings, head_dim: int | None, outline: _Outline, width: int, ratio: float
) -> Settings:
    """With this centre, unless the settings say otherwise."""
    head_dim = head_dim or _by_width(width, {0: 8, 32: 16, 128: 32, 256: 64})
    family = {
        "name": "vit",
        "image_size": outline.image_size,
        "patch_size": outline.patch_size,
        "head_dim": head_dim,
        "stem_channels": _stem_channels(outline.patch_size, width),
    }
    space = {
        "embed_dim": _around(width, _by_width(width, {0: 4, 24: 8, 64: 16, 192: 32, 384: 64})),
        "depth": _around(outline.depth, 1),
        "num_heads": _around(max(round(width / head_dim), 2), 1),
        "mlp_ratio": _around(ratio, _RATIO_STEP),
    }
    chosen: dict[str, Settings] = {"family": family, "space": space}
    chosen = {name: own | dict(settings.get(name, {})) for name, own in chosen.items()}
    return chosen | settings | chosen


def _stem_channels(patch: int, width: int) -> list[int]:
    """They double with each halving, up to about 3/4 of the width. Empty if it cannot halve."""
    if patch == 1 or patch.bit_count() > 1:
        return []
    last = min(0.75 * width, _MOST_STEM_CHANNELS)
    strided = [last / 2**before for before in reversed(range(stem_halvings(patch)))]
    step = 8 if width >= 64 else 4
    exact = strided + [last] * _UNSTRIDED_CONVOLUTIONS
    return [max(round(each / step), 1) * step for each in exact]


def _by_width(width: int, from_width: Mapping[int, int]) -> int:
    return from_width[max(least for least in from_width if least <= width)]


def _around(centre: float, step: float) -> list[float]:
    choices = (centre - step, centre, centre + step)
    return [int(each) if each == int(each) else each for each in choices]


def _listed(choices: list[int] | int | None) -> list[int]:
    return sorted([choices] if isinstance(choices, int) else choices or [])


def _too_small(least: SearchSpace, budget: Budget) -> str:
    family: Any = least.family
    subnet = getattr(least, budget.rule)
    return (
        f"the budget is too small for {family.num_classes:,} classes at {family.image_size} px: "
        f"the least start, of width {subnet.embed_dim} and depth {subnet.depth}, has "
        f"{sizes_text(least, budget.rule, budget)}"
    )

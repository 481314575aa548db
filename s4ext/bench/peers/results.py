"""What a race measured, and the ratios that follow from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from s4ext.bench.peers.engine import TYPES, PyTorch, Settings

OURS = "s4ext"
IMAGES_A_SUBNET = (100, 1000)


@dataclass(frozen=True)
class Result:
    """Rates are subnet-images a second."""

    engine: str
    dtype: str
    rate: float
    """The median of `rates`, which has one for each round."""
    rates: list[float]
    setup_seconds: float
    """What a new subnet costs beyond its images."""
    rate_with_setup: dict[int, float]
    """By the images that each subnet is scored on."""
    error: float
    """The norm of the logits' error over theirs."""
    settings: Settings

    @classmethod
    def of(
        cls,
        engine: str,
        dtype: str,
        rates: list[float],
        first_call: tuple[float, float],
        error: float,
        settings: Settings,
    ) -> Result:
        """`first_call` is the seconds and the images of one subnet's."""
        rate, (first_seconds, first_images) = median(rates), first_call
        setup = max(first_seconds - first_images / rate, 0)
        with_setup = {images: images / (setup + images / rate) for images in IMAGES_A_SUBNET}
        return cls(engine, dtype, rate, rates, setup, with_setup, error, settings)

    def __str__(self) -> str:
        return f"{self.engine} {self.dtype}"


@dataclass(frozen=True)
class Ratio:
    against: str
    """A type, for the fastest peer in it; "any", for the fastest peer of all; or "pytorch"."""
    ours: str
    theirs: str
    ratio: float
    """The median of `ratios`, which has one for each round."""
    ratios: list[float]
    ratio_with_setup: dict[int, float]
    """Of the sides that are fastest at so many images, which may be others."""


def _ratio(against: str, ours: Sequence[Result], theirs: Sequence[Result]) -> Ratio:
    own, other = (max(side, key=lambda result: result.rate) for side in (ours, theirs))
    ratios = [a / b for a, b in zip(own.rates, other.rates, strict=True)]
    with_setup = {
        images: max(each.rate_with_setup[images] for each in ours)
        / max(each.rate_with_setup[images] for each in theirs)
        for images in IMAGES_A_SUBNET
    }
    return Ratio(against, str(own), str(other), median(ratios), ratios, with_setup)


def ratios_of(results: Sequence[Result]) -> list[Ratio]:
    ours = [each for each in results if each.engine == OURS]
    pytorch = [each for each in results if each.engine == PyTorch.name]
    peers = [each for each in results if each.engine not in (OURS, PyTorch.name)]
    pairs = {
        dtype: [[each for each in side if each.dtype == dtype] for side in (ours, peers)]
        for dtype in TYPES
    } | {"any": [ours, peers], PyTorch.name: [ours, pytorch]}
    return [_ratio(against, *pair) for against, pair in pairs.items() if all(pair)]
